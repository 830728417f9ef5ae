import time
from concurrent.futures import ThreadPoolExecutor

from onnxhone.precision.weights.once import Once


def test_threads_that_ask_together_get_one_thing():
    once = Once()

    def make():
        time.sleep(0.02)
        return once("part", object), object()

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: once("whole", make), range(4)))) == 1
