"""tools/circles, on small source trees."""

from pathlib import Path

import pytest

from harness import CHECKOUT


@pytest.fixture
def circles(native):
    def run(*chains):
        """Each chain lists files, of which each calls the next. A file defines its own stem."""
        top = Path(native.directory)
        calls = {file: [] for chain in chains for file in chain.split()}
        for files in map(str.split, chains):
            for caller, callee in zip(files, files[1:]):
                calls[caller].append(Path(callee).stem)
        for file, callees in calls.items():
            source, output = top / f"{file}.c", top / f"build/obj/{file}.o"
            for path in source, output:
                path.parent.mkdir(parents=True, exist_ok=True)
            body = "".join(f"void {name}(void); {name}();" for name in callees)
            source.write_text(f"void {source.stem}(void) {{ {body} }}\n")
            native.run(["gcc", "-c", "-o", output, source])
        return native.run([CHECKOUT / "tools/circles", "--source", top, top / "build"], check=False)
    return run


def test_calls_that_go_down_and_a_small_circle_pass(circles):
    process = circles("server/a server/b server/c server/d server/a common/cli/e common/base/f",
                      "client/cmd/g client/lib/h common/base/f")
    assert (process.status, process.stdout) == (0, "")


@pytest.mark.parametrize("chains, words", [
    (["server/a server/export/b server/a"],
     ["crosses a directory", "server/a.c -> server/export/b.c (b)",
      "server/export/b.c -> server/a.c (a)"]),
    (["server/a server/b server/c server/d server/e server/a"],
     ["5 files holds more than 4", "server/e.c -> server/a.c (a)"]),
    (["common/base/a common/cli/b"], ["library", "common/base/a.c -> common/cli/b.c (b)"]),
    (["client/lib/a client/nbd/b"], ["library", "client/lib/a.c -> client/nbd/b.c (b)"]),
    (["server/a", "client/a"], ["a is defined in client/a.c and server/a.c"]),
])
def test_a_broken_rule_fails_and_names_the_files(circles, chains, words):
    process = circles(*chains)
    assert process.status == 1
    for word in words:
        assert word in process.stdout
