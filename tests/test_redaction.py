import pytest

from ray_ddp.packaging.literals import without_secrets
from ray_ddp.utils import redaction
from ray_ddp.utils.redaction import is_secret, redacted, redacted_command
from ray_ddp.utils.wording import for_terminal

OPAQUE = "4f1c9e02b7d34a58"


@pytest.mark.parametrize(
    "name",
    [
        "hf_token",
        "--hf-token",
        "HF_TOKEN",
        "apiKey",
        "api_key",
        "AWS_SECRET_ACCESS_KEY",
        "db_pass",
        "PASSWORD",
    ],
)
def test_a_name_makes_a_secret(name):
    assert is_secret(name, "x")


def test_what_only_sounds_like_a_secret_is_none():
    ordinary = {
        "pad_token": "pad",
        "token": "<image>",
        "lang_token": "eng_Latn",
        "pool_token": "first_token",
        "instance_token": "sks",
        "user_token": "### Human: ",
        "db_keys": "customer",
        "pass": "green",
        "tokenizer": "gpt2",
        "max_tokens": "12",
        "label_key": "sentence1",
        "PAT": r"'s|'t|\p{L}+| ?\p{N}{1,3}",
        "second_pass": "fast",
        "PWD": "/home/someone/project-2024",
        "PASSWORD_FILE": "/run/password",
    }
    assert [name for name, value in ordinary.items() if is_secret(name, value)] == []
    assert all(is_secret(name, OPAQUE[:12]) for name in ("slack_token", "pwd", "api_keys"))
    assert is_secret("openai_key", OPAQUE)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:p@ss@db/x", "postgresql://me:***@db/x"),
        ("mysql://me:a/b@db/x", "mysql://me:***@db/x"),
        (f"Bearer {OPAQUE} of the Bearer plant", "Bearer *** of the Bearer plant"),
        ("https://h/a?X-Amz-Date=20260101T0Z&v=1", "https://h/a?X-Amz-Date=***&v=1"),
        ("redis://:word@db", "redis://:***@db"),
        (f"https://{OPAQUE}@host/repo", "https://***@host/repo"),
        ("https://h/a?v=1&X-Amz-Signature=ab&n=2", "https://h/a?v=1&X-Amz-Signature=***&n=2"),
        ("host=db password=word user=me", "host=db password=*** user=me"),
        ("refused hf_" + "a1" * 17, "refused ***"),
        ("s3://b/k?scheme=http&endpoint_override=h:9", None),
        ("abfs://container@depot/x and http://h:80/a@b", None),
    ],
)
def test_a_credential_is_known_by_its_form(text, shown):
    assert redacted(text) == (shown or text)


def test_a_known_secret_is_hidden_wherever_it_turns_up(monkeypatch):
    monkeypatch.setattr(redaction, "_given", set())
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    redaction.add_secrets({"api_key": OPAQUE, "model": "resnet18"})
    text = f"postgresql took postgres and {OPAQUE} for resnet18\x1b[2J\n\u202e"
    assert for_terminal(text) == "postgresql took *** and *** for resnet18\\x1b[2J\n\\u202e"


def test_a_command_keeps_all_but_its_secrets():
    words = ["train", "--hf-token", "x", "--api_key=y", "--data", "mysql://a:b@c", "--lr", "1"]
    shown = "train --hf-token *** --api_key=*** --data mysql://a:***@c --lr 1"
    assert " ".join(redacted_command(words)) == shown


def test_source_loses_the_secrets_that_are_written_into_it_and_nothing_else():
    kept = 'a = f"mysql://{me}:{word}@db"\nlogin(token="HF_TOKEN")\nb = {"password": "account"}\n'
    written = f'TOKEN = "{OPAQUE}"\nc = connect("mysql://me:word@db")\n'
    hidden = 'TOKEN = "***"\nc = connect("mysql://me:***@db")\n'
    assert without_secrets((kept + written).encode()).decode() == kept + hidden


@pytest.mark.parametrize(
    "line",
    [
        'os.environ.setdefault("WANDB_API_KEY", "%s")',
        'os.getenv("MY_API_TOKEN", "%s")',
        'def fetch(url, api_key="%s"): pass',
        'parser.add_argument("--api-key", default="%s")',
        'USER, PASSWORD = "someone", "%s"',
        'get(url, auth=("me", "%s"))',
        'SECRET_KEY = b"%s"',
        '# password = "%s"',
    ],
)
def test_each_way_to_write_a_secret_into_source(line):
    assert without_secrets((line % OPAQUE).encode()).decode() == line % "***"
