import threading
import time

from torchrec_io.data.pool import run_ahead


def test_the_consumer_takes_a_job_though_another_thread_is_reading_one():
    is_reading, both_running = threading.Event(), threading.Barrier(2, timeout=20)

    def jobs():
        yield from (str, str)
        is_reading.set()
        time.sleep(0.2)
        yield from (both_running.wait, both_running.wait)

    results = run_ahead(jobs(), threads=2, depth=2)
    next(results)
    is_reading.wait()
    next(results)
    assert sorted(results) == [0, 1]
