"""Many large TF1 models in one program, each in a graph and a session of its own, and each saved to disk.

    python examples/graph_per_task.py models/ --tasks 30 --mib 400

Closing a session doesn't free its graph. The graph waits in a reference cycle, and Python's collector, which counts
objects and not bytes, sees no reason to hurry. So each task is a function, whose variables end with it, and
`run_scope` frees what they leave. For a leak that survives even that, swap `run_scope` for `safetrain.isolated`.
"""

import argparse
import os

import numpy as np
import tensorflow.compat.v1 as tf

import safetrain
from safetrain.memory import format_size

# TensorFlow's graph optimizer works on copies of the graph, constants and all. Without it the peak is about half.
CONFIG = tf.ConfigProto(graph_options={"rewrite_options": {"disable_meta_optimizer": True}})


@safetrain.run_scope
def run_task(task, directory, mib):
    """Fit a linear probe to one row of a `mib` MiB table, save it, and return its loss."""
    with tf.Graph().as_default(), tf.Session(config=CONFIG) as sess:
        table = tf.constant(np.random.default_rng(task).random((mib * 1024, 256), dtype="float32"))
        row = tf.placeholder("int32", ())
        probe = tf.get_variable("probe", (256,), initializer=tf.zeros_initializer())
        loss = tf.square(tf.reduce_sum(tf.gather(table, row) * probe) - 1)
        step = tf.train.GradientDescentOptimizer(0.003).minimize(loss)
        saver = tf.train.Saver()
        sess.run(probe.initializer)
        for _ in range(10):
            last_loss, _ = sess.run([loss, step], feed_dict={row: task})
        # A meta graph holds every constant, and writing one copies them all: that is the spike when saving.
        saver.save(sess, os.path.join(directory, f"task-{task}"), write_meta_graph=False)
    return float(last_loss)


def main(argv=None):
    parser = argparse.ArgumentParser(description="Work through many large graphs with the memory of one.")
    parser.add_argument("directory", help="where the models go")
    parser.add_argument("--tasks", type=int, default=5)
    parser.add_argument("--mib", type=int, default=50, help="the size of each graph's constant")
    args = parser.parse_args(argv)
    for task in range(args.tasks):
        loss = run_task(task, args.directory, args.mib)
        print(f"task {task}: loss {loss:.1e}, memory {format_size(safetrain.memory_usage())}")


if __name__ == "__main__":
    main()
