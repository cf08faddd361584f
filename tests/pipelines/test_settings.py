from pathlib import Path

import pytest
from commands import mistake

LEVELS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(11))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(f"{LEVELS}? *a11\n: 1", "a key must be text", id="aliases as a key"),
        pytest.param(f"{LEVELS}output: {{? *a11 : 1}}", "a key must be text", id="deeper"),
        pytest.param(f"a: &a {'x' * 9000}\noutput: [{'*a,' * 2000}]", "16 MiB", id="long text"),
        *((f"output: !!{tag} abc", f"is no !!{tag}") for tag in ("int", "bool", "timestamp")),
        ("output: !!float ''", "line 1, is not valid YAML"),
        ("output: !!set [a]", "not valid YAML"),
        ('sources: a\noutput: "o\\0"', "output holds a NUL"),
        ('sources: [a, "\\0"]\noutput: o', "sources holds a NUL"),
        ('sources: a\noutput: "\\ud800"', "surrogates not allowed"),
    ],
)
def test_a_bad_job_file_gets_one_message(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(text)
    assert message in mistake("run", "job.yaml")
