"""A TF1 session loop that finishes whether or not TensorFlow leaks beneath it. It doesn't import safetrain.

    safetrain run --memory-limit 2GiB --restarts 20 examples/session_loop.py checkpoints/

Some TensorFlow versions lost gigabytes an hour in `sess.run` itself. This program can't be at fault, since a
finalized graph refuses new ops and the loop keeps nothing. So if `safetrain run` ever stops it, the leak is
TensorFlow's, and the restart picks up from the Saver's last checkpoint with a fresh heap.
"""

import argparse
import os

import numpy as np
import tensorflow.compat.v1 as tf


def batch(step):
    """Return the batch of a step, the same in any process."""
    features = np.random.default_rng(step).standard_normal((64, 20), dtype="float32")
    return features, features[:, :4].argmax(axis=1)


def train(directory, steps, save_every=1000):
    """Train up to step `steps`, and return the step that it resumed from and the last loss."""
    with tf.Graph().as_default() as graph:
        x, y = tf.placeholder("float32", (None, 20)), tf.placeholder("int64", (None,))
        dropout_rate = tf.placeholder("float32", ())
        hidden = tf.nn.relu(x @ tf.get_variable("hidden", (20, 64)))
        logits = tf.nn.dropout(hidden, rate=dropout_rate) @ tf.get_variable("output", (64, 4))
        loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
        global_step = tf.train.get_or_create_global_step()
        train_op = tf.train.AdamOptimizer(0.01).minimize(loss, global_step)
        initialize, saver = tf.global_variables_initializer(), tf.train.Saver(max_to_keep=2)
    graph.finalize()

    with tf.Session(graph=graph) as sess:
        if checkpoint := tf.train.latest_checkpoint(directory):
            saver.restore(sess, checkpoint)
        else:
            sess.run(initialize)
        start, last_loss = sess.run(global_step), None
        for step in range(start + 1, steps + 1):
            features, labels = batch(step)
            last_loss, _ = sess.run([loss, train_op], feed_dict={x: features, y: labels, dropout_rate: 0.1})
            if step % save_every == 0 or step == steps:
                saver.save(sess, os.path.join(directory, "model"), step, write_meta_graph=False)
                print(f"step {step}: loss {last_loss:.3f}", flush=True)
    return start, last_loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A TF1 session loop that resumes from its own checkpoints.")
    parser.add_argument("directory", help="where the checkpoints go")
    parser.add_argument("--steps", type=int, default=5000)
    args = parser.parse_args()
    train(args.directory, args.steps)
