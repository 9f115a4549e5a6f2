"""The installed package, and the README's snippets, as an outside project sees them."""

import re
import subprocess

from support import BUILD, LONG, ROOT, Case, main, run


def lines_of(text):
    return "\n".join(line.strip() for line in text.strip().splitlines())


class Package(Case):
    def cmake(self, *arguments):
        done = run(*arguments, program="cmake")
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr)

    def test_the_readme_shows_the_examples(self):
        snippets = re.findall(r"```cpp\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
        self.assertEqual(len(snippets), 2)
        for snippet, side in zip(snippets, ("trainer", "engine"), strict=True):
            source = (ROOT / "examples" / f"{side}.cc").read_text()
            self.assertIn(lines_of(snippet), lines_of(source))

    def test_the_examples_build_and_run_against_an_install(self):
        prefix, build = self.folder("prefix"), self.folder("build")
        self.cmake("--install", BUILD, "--prefix", prefix)
        self.cmake(
            "-S", ROOT / "examples", "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"
        )
        self.cmake("--build", build)
        self.assertEqual(run("--version", program=prefix / "bin" / "weightwire").returncode, 0)

        trainer = self.start(build / "example_trainer", "127.0.0.1:0", stdout=subprocess.PIPE)
        engine = run(trainer.stdout.readline().strip(), program=build / "example_engine")
        self.assertEqual((engine.returncode, trainer.wait(LONG)), (0, 0), engine.stderr)
        seen = re.findall(r"step (\d+): (\d+) weights", engine.stdout)
        self.assertEqual(seen[-1][0], "10")
        for step, count in set(seen):
            expected = sum(len(range(each, 1024 * 1024, 100)) for each in range(1, int(step) + 1))
            self.assertEqual(int(count), expected)

    def test_public_headers_include_only_the_standard_library(self):
        for header in (ROOT / "include" / "weightwire").iterdir():
            for included in re.findall(r"#include (\S+)", header.read_text()):
                self.assertRegex(included, r'^(<[a-z_]+>|"weightwire/\w+\.h")$', header)


if __name__ == "__main__":
    main()
