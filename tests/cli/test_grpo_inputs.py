"""Data files and reward functions."""

import json
import sys
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from changeover.cli.grpo.data import read_examples
from changeover.cli.grpo.job import Example, Message
from changeover.cli.grpo.rewards import gsm8k, load_reward, require_numbers, score
from changeover.cli.grpo.task import Task
from changeover.errors import ChangeoverError
from tests.support.fuzzing import JSON

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Two and two?"}]
ROWS = [
    {"question": "Zoë has 3\u2028and 4?", "answer": "3 + 4\n#### 7"},
    {"Prompt": "1 - 1?", "Answer": 0, "id": 9},
    {"prompt": CHAT, "reward_model": {"ground_truth": "4"}},
]
EXPECTED = [
    ("Zoë has 3\u2028and 4?", "3 + 4\n#### 7"),
    ("1 - 1?", 0),
    ([Message("system", "Be brief."), Message("user", "Two and two?")], "4"),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("separator", ["\n", "\r\n", "\r", "\n \n\n"])
def test_json_lines(tmp_path, encoding, separator):
    path = tmp_path / "data.jsonl"
    path.write_bytes(separator.join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode(encoding))
    assert [(example.prompt, example.answer) for example in read_examples(path)] == EXPECTED


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"question": "a"', "whole JSON object"),
        (b"[" * 100_000, "whole JSON object"),
        (b'[{"question": "a"}]', "is a list"),
        (b'{"text": "a"}', "no prompt, only the fields 'text'"),
        (b'{"question": " "}', "is empty"),
        (b'{"prompt": [{"role": "system", "content": "a"}, {"role": "user", "content": ""}]}', "is empty"),
        (b'{"messages": [{"role": "GPT", "content": "4"}]}', "assistant's reply"),
        (b'{"question": 5}', "must be text"),
        (b'{"prompt": [{"role": "user"}]}', "content"),
        (b'{"messages": [{"role": "assistant", "content": "4"}]}', "assistant's reply"),
        (b'{"question": "Zo\xeb"}', "not UTF-8"),
        (b'{"question": "a"}', "there is no answer"),
        (b'{"question": "a", "answer": "1/2"}', "found '1/2'"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_line(tmp_path, line, message):
    path = tmp_path / "data.jsonl"
    path.write_bytes(b'{"question": "a", "answer": 1}\n\n' + line)
    with pytest.raises(ChangeoverError, match=f"data.jsonl, line 3.*{message}"):
        require_numbers(read_examples(path))


def test_damaged_utf16_is_refused(tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_bytes('{"question": "a\ud800b"}'.encode("utf-16", "surrogatepass"))
    with pytest.raises(ChangeoverError, match=r"line 1.*Save the file as UTF-8"):
        read_examples(path)


def test_a_message_reaches_the_model_or_is_refused(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "user": 1, "hi": 2, "go": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for m in messages if m.role == 'user' %}user {{ m.content | trim }} {% endfor %}go"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(tmp_path)
    transformers.LlamaConfig().save_pretrained(tmp_path)

    def prompts(*roles):
        path = tmp_path / "data.jsonl"
        path.write_text(json.dumps({"prompt": [{"role": role, "content": " hi "} for role in roles]}))
        sizes = dict.fromkeys(("max_new_tokens", "prompts", "group_size"), 1)
        given = {"model": str(tmp_path), "trust_remote_code": False, "reward": None}
        return Task(SimpleNamespace(examples=read_examples(path), **given, **sizes)).prompts(1)

    assert prompts("User", "human ") == [[1, 2, 1, 2, 3]]
    for role in ("customer", "system"):
        with pytest.raises(ChangeoverError, match=f"line 1.*leaves out message 2, whose role is '{role}'"):
            prompts("user", role, "user")


def test_any_file_gives_examples_or_our_error(tmp_path):
    path = tmp_path / "data.jsonl"
    names = st.sampled_from(["prompt", "messages", "answer", "reward_model"])
    rows = st.dictionaries(names, JSON | st.just(CHAT)).map(lambda row: json.dumps(row).encode())
    pieces = st.sampled_from([b"\n", b"\xff\xfe", b"\xef\xbb\xbf", b"PAR1", b"9" * 5000])

    @settings(max_examples=60, deadline=None)
    @given(st.lists(rows | pieces | st.binary(), max_size=3))
    def read(parts):
        path.write_bytes(b"".join(parts))
        try:
            require_numbers(examples := read_examples(path))
        except ChangeoverError as error:
            assert "data.jsonl" in str(error)
        else:
            assert examples and all(example.prompt for example in examples)

    read()


def test_verl_parquet(tmp_path, monkeypatch):
    row = {"data_source": "gsm8k", "prompt": CHAT, "reward_model": {"style": "rule", "ground_truth": "4"}}
    path = tmp_path / "train"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row] * 2000), path)
    examples = read_examples(path)
    assert len(examples) == 2000
    assert examples[-1] == Example(*EXPECTED[2], f"{path}, row 2000")

    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ChangeoverError, match="not a whole parquet file"):
        read_examples(path)
    monkeypatch.setattr(pyarrow, "__version__", "9.0.0")
    with pytest.raises(ChangeoverError, match=r"needs pyarrow 14\.0\.1 or later, and 9\.0\.0 is installed"):
        read_examples(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ChangeoverError, match=r"needs pyarrow 14\.0\.1 or later .*`parquet` extra"):
        read_examples(path)


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("So 3 + 4 = 7.", "3 + 4 = <<3+4=7>>7\n#### 7", 1),
        ("7 - 4 = 3", "#### 7", 0),
        ("It costs $1,250.00!", "#### 1,250", 1),
        ("#### 18\nQuestion 2: ...", 18, 1),
        (r"\boxed{18}, in 3 steps", "18", 1),
        ("It is 18\n####", "18", 1),
        ("It falls to -3", "#### -3", 1),
        ("It falls to -3", 3, 0),
        ("10-3", 3, 1),
        ("1,2,3", 3, 1),
        ("about .5", 0.5, 1),
        ("17", 7, 0),
        ("seven", 7, 0),
        ("", 0, 0),
        ("9" * 10_000, 9, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_gsm8k(completion, answer, expected):
    assert gsm8k(completion, answer) == expected


def test_a_users_reward(tmp_path, monkeypatch):
    (tmp_path / "users_rewards.py").write_text(
        "def length(completion, answer): return len(completion) / answer\n"
        "def text(completion, answer): return '1'\n"
        "def nan(completion, answer): return float('nan')\n"
        "def several(completion, answer): return __import__('numpy').ones(2)\n"
        "def lone(completion): return 0\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    example = Example("q", 2, "line 4")
    for name in ("users_rewards:length", f"{tmp_path}/users_rewards.py:length"):
        assert score(load_reward(name), "abc", example) == 1.5
    with pytest.raises(ChangeoverError, match=r"ZeroDivisionError.*users_rewards.py:1, for line 4"):
        score(load_reward("users_rewards:length"), "abc", Example("q", 0, "line 4"))
    for name, message in {
        "users_rewards:text": "returned '1' for line 4",
        "users_rewards:nan": "returned nan",
        "users_rewards:several": r"returned array\(",
        "users_rewards:lone": r"function of \(completion, answer\)",
        "users_rewards:absent": "no attribute 'absent'",
        "users_absent:length": "No module named",
        "users_rewards": "write module:function",
    }.items():
        with pytest.raises(ChangeoverError, match=message):
            score(load_reward(name), "abc", example)


@pytest.mark.parametrize("name", ["math.py", "my reward.v2.PY"])
def test_a_rewards_file_is_the_one_that_runs(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ChangeoverError, match="No such file"):
        load_reward(f"~/{name}:pow")
    code = "import math\r\ndef pow(completion, answer):\r\n\treturn math.sqrt(answer)\r\n"
    (tmp_path / name).write_text(code, "utf-16")
    with pytest.raises(ChangeoverError, match="in UTF-8"):
        load_reward(f"~/{name}:pow")
    (tmp_path / name).write_text(code, "utf-8-sig")
    assert load_reward(f"~/{name}:pow")("", 9) == 3
