"""`weightwire bench`, run as users run it."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from support import EMULATED, LONG, PROGRAM, ROOT, Case, main, run

SMALL = ("bench", "--size", "4MiB", "--steps", "2", "--device", "cpu")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Bench(Case):
    def test_the_report_has_every_figure(self):
        report = self.report(*SMALL, "--transport", "tcp")
        self.assertIs(report["exact"], True)
        self.assertEqual((report["device"], report["transport"]), ("cpu", "tcp"))
        self.assertAlmostEqual(report["density"], 0.01, delta=0.003)
        self.assertGreater(report["copy_ms"], 0)
        timed = [report[key] for key in ("publish_ms", "install_ms", "latency_ms")]
        for times in (*timed, report["dense"]["latency_ms"], report["dense"]["pause_ms"]):
            self.assertTrue(0 < times["p50"] <= times["p99"], times)

    def test_people_get_a_table_and_progress(self):
        done = run(*SMALL)
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertRegex(done.stdout, r"exact +yes")
        self.assertIn("while decoding", done.stderr)

    def test_bytes_stay_within_their_limits(self):
        flags = ("bench", "--size", "32 mb", "--steps", "1", "--device", "cpu", "--density")
        self.assertLessEqual(self.report(*flags, "1%")["bytes_per_change"], 3.5)
        self.assertLessEqual(self.report(*flags, "1")["bytes_per_change"], 2.04)
        self.assertIsNone(self.report(*flags, "0")["bytes_per_change"])

    def test_on_a_gpu(self):
        report = self.report("bench", "--size", "64MiB", "--steps", "2", "--device", "cuda")
        self.assertEqual((report["exact"], report["device"]), (True, "cuda"))

    def test_on_the_emulated_gpu(self):
        flags = ("--size", "512KiB", "--steps", "1", "--device", "cuda", "--transport", "tcp")
        report = self.report("bench", *flags, program=EMULATED)
        self.assertEqual((report["exact"], report["device"]), (True, "cuda"))

    def test_bad_flags_are_named(self):
        for flags, part in (
            (["--sise", "1G"], "--sise"),
            (["--size", "lots"], "lots"),
            (["--size", "12"], "unit"),
            (["--density", "2"], "--density"),
            (["--steps", "0"], "--steps"),
            (["--device", "tpu"], "--device"),
            (["--transport", "pigeon"], "pigeon"),
            (["--model", "a", "--size", "1G"], "--model"),
            (["--address", "nowhere"], "nowhere"),
        ):
            with self.subTest(flags):
                self.assert_refused(["bench", *flags], part, status=2)

    def test_a_missing_gpu_is_named(self):
        hidden = {"CUDA_VISIBLE_DEVICES": ""}
        self.assert_refused(["bench", "--device", "cuda"], "cannot use cuda:0", env=hidden)

    def test_a_port_in_use_is_named(self):
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
            self.assert_refused([*SMALL, "--address", address], address, "in use")

    def test_version_and_help(self):
        self.assertRegex(run("--version").stdout, r"^weightwire \d+\.\d+\.\d+\n$")
        self.assertIn("--density", run("bench", "--help").stdout)
        self.assertEqual(run().returncode, 2)

    def start_long_run(self):
        bench = self.start(
            PROGRAM, "bench", "--size", "1MiB", "--steps", "100000", "--device", "cpu",
            stderr=subprocess.PIPE,
        )  # fmt: skip
        self.assertTrue(any("passes alone" in line for line in bench.stderr))
        children = Path(f"/proc/{bench.pid}/task/{bench.pid}/children")
        if not children.exists():
            self.skipTest("this kernel does not list a process's children")
        return bench, [int(pid) for pid in children.read_text().split()]

    def assert_all_end(self, children):
        self.assertEqual(len(children), 2)
        deadline = time.monotonic() + LONG
        while any(map(is_running, children)):
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def test_its_processes_end_when_it_is_killed(self):
        bench, children = self.start_long_run()
        bench.kill()
        self.assert_all_end(children)

    def test_a_rank_that_dies_ends_the_run(self):
        bench, children = self.start_long_run()
        os.kill(children[1], signal.SIGKILL)
        self.assertIn("engine-0 rank 0 died", bench.stderr.read())
        self.assertEqual(bench.wait(LONG), 1)
        self.assert_all_end(children)

    def follow_distilgpt2(self, transport):
        fetched = run(
            ROOT / "bench" / "fetch_model.py", "distilbert/distilgpt2", program=sys.executable
        )
        if fetched.returncode != 0:
            self.skipTest(fetched.stderr.strip())
        report = self.report(
            "bench", "--model", fetched.stdout.strip(), "--steps", "20", "--replicas", "2",
            "--transport", transport,
        )  # fmt: skip
        self.assertIs(report["exact"], True)
        self.assertEqual(report["transport"], transport)
        self.assertGreater(report["density"], 0.0001)
        self.assertGreater(report["decode"]["steps"], 2 * 20)

    def test_distilgpt2_over_tcp(self):
        self.follow_distilgpt2("tcp")

    def test_distilgpt2_over_ucx(self):
        self.follow_distilgpt2("ucx")


if __name__ == "__main__":
    main()
