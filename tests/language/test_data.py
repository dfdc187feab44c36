"""From files as people have them to the tokens that count."""

import csv
import gzip
import json
import re
from pathlib import Path

import pandas as pd
import pytest

from ray_ddp import InputError
from ray_ddp.data.chats.encoding import Encoder
from ray_ddp.data.chats.sets import read_sets
from tests.language import tiny
from tests.language.tiny import assistant, user

TOKENIZER = tiny.tokenizer()
CHAT = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
PROMPT = "<|start|>user\nQ1<|end|>\n<|start|>assistant\n"


def read(data, pairs=False, chat=False, most=200, share=0.0, tokenizer=TOKENIZER):
    return read_sets(data, Encoder(tokenizer, most), pairs, chat, share)


def texts(dataset):
    """Returns each row's text, with what counts in brackets."""
    samples = (dataset[n] for n in range(len(dataset)))
    rows = (row for each in samples for row in zip(each["input_ids"], each["labels"], strict=True))
    words = (
        [(TOKENIZER.decode([t]), label >= 0) for t, label in zip(*row, strict=True)] for row in rows
    )
    return [
        "".join(f"[{w}]" if counts else w for w, counts in row).replace("][", "") for row in words
    ]


def of_row(row, **how):
    return texts(read(tiny.write("rows.jsonl", [row]), **how)[0])


@pytest.mark.parametrize(
    ("row", "counted"),
    [
        ({"messages": CHAT, "prompt": "Q1", "id": 3}, ["A1", "A2"]),
        ({"prompt": CHAT[:3], "completion": CHAT[3:]}, ["A2"]),
        ({"messages": [CHAT[0], assistant("A1", weight=0), *CHAT[2:]]}, ["A2"]),
        ({"messages": [*CHAT[:3], assistant([{"type": "text", "text": "A2"}])]}, ["A1", "A2"]),
        (
            {
                "conversations": [
                    {"from": r, "value": m["content"]}
                    for r, m in zip(["human", "gpt"] * 2, CHAT, strict=True)
                ]
            },
            ["A1", "A2"],
        ),
    ],
)
def test_the_assistants_turns_count_with_their_end(row, counted):
    expected = TOKENIZER.apply_chat_template(CHAT, tokenize=False)
    for answer in counted:
        expected = expected.replace(f"{answer}<|end|>\n", f"[{answer}<|end|>\n]")
    assert of_row(row) == [expected]


def test_plain_text_ends_with_the_end_token():
    assert of_row({"text": "abc"}) == of_row({"text": "abc<eos>"}) == ["a[bc<eos>]"]
    assert of_row({"prompt": "2+2=", "completion": 4}) == ["2+2=[4<eos>]"]
    assert of_row({"prompt": "Q1", "completion": "A1"}, chat=True) == [f"{PROMPT}[A1<|end|>\n]"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": CHAT[:1], "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"prompt": "Q1", "chosen": [assistant("yes")], "rejected": [assistant("no")]},
        {"chosen": [CHAT[0], assistant("yes")], "rejected": [CHAT[0], assistant("no")]},
        {
            "prompt": "Q1",
            "chosen": [CHAT[0], assistant("yes")],
            "rejected": [CHAT[0], assistant("no")],
        },
        {"conversations": CHAT[:1], "chosen": assistant("yes"), "rejected": assistant("no")},
        {
            "input": {"messages": CHAT[:1]},
            "preferred_output": [assistant("yes")],
            "non_preferred_output": [assistant("no")],
        },
    ],
)
def test_the_forms_of_a_pair(row):
    assert of_row(row, pairs=True) == [f"{PROMPT}[{each}<|end|>\n]" for each in ("yes", "no")]


def test_no_part_of_a_question_is_dropped():
    system = {"role": "system", "content": "S"}
    pair = {"chosen": [CHAT[0], assistant("yes")], "rejected": [CHAT[0], assistant("no")]}
    chosen, _ = of_row(pair | {"prompt": [system, CHAT[0]]}, pairs=True)
    assert chosen == f"<|start|>system\nS<|end|>\n{PROMPT}[yes<|end|>\n]"
    for row, words in [
        (pair | {"prompt": [user("Q2")]}, "is not what `chosen` and `rejected` begin with"),
        ({"chosen": [system, *CHAT[:2]], "rejected": [system, *CHAT[2:]]}, "before an answer"),
        ({"system": "S", "prompt": "Q", "chosen": "a", "rejected": "b"}, "Train with --chat"),
    ]:
        with pytest.raises(InputError, match=words):
            of_row(row, pairs=True)


def test_a_file_that_is_packed_in_another_way_is_not_passed_over():
    Path("data").mkdir()
    tiny.write("data/train-a.jsonl", tiny.completions(2))
    Path("data/train-a.jsonl.zst").touch()
    assert len(read("data")[0]) == 2
    Path("data/train-b.jsonl.zst").touch()
    with pytest.raises(InputError, match=r"train-b\.jsonl\.zst cannot be read"):
        read("data")


def test_a_pair_of_texts_has_the_prompt_that_both_begin_with():
    row = {"chosen": "It is blue", "rejected": "It is red"}
    assert of_row(row, pairs=True) == ["It is[ blue<eos>]", "It is[ red<eos>]"]
    with pytest.raises(InputError, match="its instruction would not be used"):
        of_row(row | {"instruction": "What colour is it?"}, pairs=True)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # it writes the last turn in another way
            "{% for m in messages %}<|start|>{{ '*' if loop.last and m.role == 'assistant' }}"
            "{{ m.content }}<|end|>{% endfor %}{{ '<|start|>' if add_generation_prompt }}",
            "<|start|>Q1<|end|><|start|>[A1<|end|>]<|start|>Q2<|end|><|start|>[*A2<|end|>]",
        ),
        (  # it ends the last turn with another token
            "{% for m in messages %}<|start|>{{ m.content }}"
            "{{ '<eos>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
            "{{ '<|start|>' if add_generation_prompt }}",
            "<|start|>Q1<|end|><|start|>[A1<|end|>]<|start|>Q2<|end|><|start|>[A2<eos>]",
        ),
        (  # it closes no turn
            "{% for m in messages %}<|start|>{{ m.content }}{% endfor %}"
            "{{ '<|start|>' if add_generation_prompt }}",
            "<|start|>Q1<|start|>[A1<|start|>]Q2<|start|>[A2<eos>]",
        ),
        (
            "{{ strftime_now('%Y') }}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}",
            "2025Q1<|end|>[A1<|end|>]Q2<|end|>[A2<|end|>]",
        ),
    ],
)
def test_other_templates(template, expected):
    assert of_row({"messages": CHAT}, tokenizer=tiny.tokenizer(template)) == [expected]


def test_tool_calls_count_or_are_refused():
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    row = {
        "messages": [user("add"), assistant(None, tool_calls=[call])],
        "tools": [{"name": "add"}],
    }
    template = (
        "{{ tools[0].name }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function.name }}({{ c.function.arguments.a }}){% endfor %}<|end|>{% endfor %}"
    )
    assert of_row(row, tokenizer=tiny.tokenizer(template)) == ["addadd<|end|>[add(1)<|end|>]"]
    with pytest.raises(InputError, match="line 1: the chat template leaves out its tool calls"):
        of_row(row)


def test_a_template_that_would_never_stop_is_refused():
    foreign = tiny.tokenizer(tiny.TEMPLATE.replace("<|end|>", "<|im_end|>"))
    with pytest.raises(InputError, match="which is no token of the model"):
        of_row({"messages": CHAT}, tokenizer=foreign)


def test_each_format_gives_the_same_samples(s3):
    rows = [*tiny.completions(6), {"prompt": [user('a,"b"\n;')], "completion": [assistant("=1")]}]
    expected, table = texts(read(tiny.write("a.jsonl", rows))[0]), pd.DataFrame(rows)
    lines = Path("a.jsonl").read_text()
    Path("b.json").write_text(json.dumps(rows, indent=2))
    Path("c.json").write_bytes(b"\xef\xbb\xbf" + lines.replace("\n", "\r\n\r\n").encode())
    Path("d.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    table.to_parquet("e.parquet")
    table.to_csv("f.csv")
    table.map(json.dumps).to_csv(
        "g.csv", sep=";", index=False, encoding="utf-8-sig", quoting=csv.QUOTE_ALL
    )
    client, bucket, address = s3
    client.upload_file("e.parquet", bucket, "runs/data/train-0.parquet")
    for data in (*Path().glob("[b-g].*"), address.replace("?", "/data?")):
        assert texts(read(data)[0]) == expected, data


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"', "a.jsonl, line 3: it is not JSON"),
        (
            "a.jsonl",
            '{"text": "a"}\n{"question": "b"}',
            "line 2: it has values in question. A row needs",
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}', "line 2: its `text` has half of"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\udce9"}', "line 2: it is not UTF-8"),
        (
            "a.jsonl",
            '{"messages": [{"role": "bot", "content": "a"}]}',
            "line 1: a message has the role",
        ),
        ("a.jsonl", '{"chosen": "a", "rejected": "b"}', "Use --recipe dpo"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "nested too deeply"),
        ("a.jsonl", json.dumps({"messages": CHAT[:1]}), "no row with a token that counts"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.json", '[\n{"text": "a"},\n\n{"text": []}]', "line 4 (row 2): its `text` is a list"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "line 2 (row 3): it is not JSON"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: it has 3 cells"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: it is not CSV"),
        ("a.csv", "My export\nprompt,completion\na,b\n", "line 1: it must name the columns"),
        ("a.parquet", "text", "a.parquet: the file is damaged"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_row_is_named(name, content, message):
    Path(name).write_text(content, errors="surrogateescape")
    with pytest.raises(InputError, match=re.escape(message)):
        read(name)


def test_a_space_after_the_comma_is_text_unless_the_header_has_one():
    Path("a.csv").write_text("prompt,completion\nQ, A\n")
    Path("b.csv").write_text('prompt, completion\nQ, "A, B"\n')
    assert [texts(read(f"{name}.csv")[0]) for name in "ab"] == [["Q[ A<eos>]"], ["Q[A, B<eos>]"]]


def test_the_summary_shows_a_sample_and_what_is_lost():
    rows = [{"prompt": "\x1bQ" * n, "completion": "A" * 5} for n in (1, 3, 9)]
    train = read(tiny.write("a.jsonl", rows), most=10)[0]
    assert texts(train) == ["\x1bQ[AAAAA<eos>]", "\x1bQ" * 3 + "[AAAA]"]
    assert "\\x1bQ[[AAAAA<eos>]]" in train.summary
    assert "Of 3 train rows, 2 are cut at --max-length 10, and 1 are left out" in train.summary


def test_no_prompt_is_on_both_sides_of_the_held_out_split():
    rows = [{"prompt": f"q{n % 50}?", "completion": str(n)} for n in range(100)]
    train, val, _ = read(tiny.write("a.jsonl", rows), share=0.1)
    prompts = [{text.partition("?")[0] for text in texts(each)} for each in (train, val)]
    assert (len(train), len(val)) == (90, 10) and prompts[0].isdisjoint(prompts[1])
    assert sorted(texts(read(tiny.write("b.jsonl", rows[::-1]), share=0.1)[1])) == sorted(
        texts(val)
    )
    one_prompt = [{"prompt": "A poem:", "completion": str(n)} for n in range(100)]
    assert len(read(tiny.write("c.jsonl", one_prompt), share=0.1)[1]) == 10


def test_a_folder_has_splits():
    for name, size in {"train-0": 2, "train/more": 3, "dev": 4, "test": 1, "notes": 9}.items():
        tiny.write(f"data/{name}.jsonl", tiny.completions(size))
    assert list(map(len, read("data", share=0.5))) == [5, 4, 1]
    assert re.search("not used: .*notes.jsonl", read("data")[0].summary)
    Path("data/train.csv").write_text("text\na\n")
    with pytest.raises(InputError, match="several formats"):
        read("data")


def test_a_file_is_tokenized_once_and_again_when_it_or_the_tokenizer_changes(monkeypatch):
    first = texts(read(tiny.write("a.jsonl", [{"messages": CHAT}]))[0])
    with monkeypatch.context() as patch:
        patch.delattr(Encoder, "encode")
        assert texts(read("a.jsonl")[0]) == first
    assert texts(read("a.jsonl", tokenizer=tiny.tokenizer("!" + tiny.TEMPLATE))[0]) == [
        "!" + first[0]
    ]
    assert texts(read(tiny.write("a.jsonl", [{"text": "ab"}]))[0]) == ["a[b<eos>]"]
