"""What a call through `isolated` costs, beside a plain spawned process that imports TensorFlow for the same work.

python benchmarks/isolated_calls.py
"""

import concurrent.futures
import multiprocessing
import statistics
import time

import safetrain


def first_op():
    import tensorflow as tf

    tf.matmul([[1.0]], [[1.0]]).numpy()
    return tf.__version__


def spawned():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_op).result()


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def main():
    call = safetrain.isolated(first_op)
    first = seconds(call)
    later = statistics.median(seconds(call) for _ in range(9))
    plain = statistics.median(seconds(spawned) for _ in range(3))
    print("| TensorFlow | first call | later call | plain spawn | later ÷ plain |\n" + "|---" * 5 + "|")
    print(f"| {call()} | {first:.1f} s | {later:.2f} s | {plain:.1f} s | {later / plain:.3f} |")


if __name__ == "__main__":
    main()
