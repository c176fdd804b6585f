"""The config file, through the real command line up to the point where `baton serve` would open its port."""

import random
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.api.keys import ApiKey, digest
from baton.cli import serve
from baton.cli.commands import build
from baton.cli.options import HttpFlags
from baton.cli.serving.lineup import engine_workers
from baton.engine.config import EngineConfig
from baton.request.errors import SetupError

FIXTURE = Path(__file__).parent / "fixtures/config-1.toml"
TEXT = FIXTURE.read_text()
COMMAND = build(["serve"])


class Listening(Exception):
    pass


@pytest.fixture
def read(monkeypatch, tmp_path):
    seen = SimpleNamespace()
    line_up, key_source = serve.line_up, serve.KeySource

    def listen(http, processes):
        seen.http = http
        raise Listening

    monkeypatch.setattr(HttpFlags, "listen", listen)
    monkeypatch.setattr(HttpFlags, "start_logging", lambda http: None)
    monkeypatch.setattr(serve, "line_up", lambda *a: setattr(seen, "models", line_up(*a)) or seen.models)
    monkeypatch.setattr(serve, "KeySource", lambda *a, **k: setattr(seen, "source", key_source(*a, **k)) or seen.source)

    def read(content, *flags):
        (path := tmp_path / "baton.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        with pytest.raises(Listening):
            COMMAND(["serve", "--config", str(path), *flags], standalone_mode=False)
        read.source = seen.source
        return SimpleNamespace(models=seen.models, keys=seen.source.keys, http=seen.http)

    return read


def test_version_1_is_read(read):
    got = read(TEXT)
    assert (got.http.port, got.http.stall_timeout, got.http.cors_origin) == (8123, 12.5, ["https://team.example"])
    chat, coder = got.models
    assert (chat.name, chat.aliases, chat.stays) == ("chat", ["gpt-4o-mini", "café"], True)
    assert (chat.engine.quantize, chat.engine.context) == ("int8", 2048)
    assert (chat.flags.sampling_defaults, coder.flags.sampling_defaults) == ('{"temperature": 0.2}', '{"top_p": 0.9}')
    assert (chat.adapters, coder.adapters) == ({"sql": "someone/sql-adapter"}, {})
    assert chat.engine.kv_disk == coder.engine.kv_disk == "/var/cache/baton"
    assert (coder.name, coder.source) == ("coder-1.5", "HuggingFaceTB/SmolLM2-360M-Instruct")
    assert (coder.engine.quantize, coder.flags.engines, coder.stays, coder.idle_seconds) == ("int4", 2, False, 90)
    assert got.keys == (
        ApiKey(digest("first secret"), "key-1"),
        ApiKey(digest("second"), "key-2"),
        ApiKey(digest("alice's secret"), "alice", "alice", frozenset({"chat"}), 4, 100_000),
        ApiKey(digest("robot"), "ci", "machines"),
    )


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " \t\n\n").rstrip(),
        TEXT.replace("version = 1", ""),
        TEXT.replace("stall-timeout", "STALL_TIMEOUT").replace("[keys.", "[Keys.").replace('"int8"', '"INT8"'),
        TEXT.replace("8123", '"8123"').replace("true", '"true"').replace("on-demand", "on_demand"),
        TEXT.replace("{ top_p = 0.9 }", """'{"top_p": 0.9}'"""),
    ],
    ids=["bom", "crlf", "spaces", "no version", "case", "quoted", "json"],
)
def test_files_as_people_save_and_type_them(read, content):
    assert read(content) == read(TEXT)


def test_a_flag_comes_before_a_variable_before_the_file_but_not_before_a_models_table(read, monkeypatch):
    monkeypatch.setenv("BATON_PORT", "1")
    monkeypatch.setenv("BATON_STALL_TIMEOUT", "2")
    monkeypatch.setenv("BATON_API_KEY", "one key with spaces")
    monkeypatch.setenv("BATON_MODEL", "/my models/a")
    got = read(TEXT, "--port", "3", "--quantize", "none")
    assert (got.http.port, got.http.stall_timeout, got.http.api_keys) == (3, 2, ["one key with spaces"])
    quantized = {model.name: model.engine.quantize for model in got.models}
    assert quantized == {"/my models/a": "none", "chat": "none", "coder-1.5": "int4"}


def test_flags_for_adapters_and_prefixes_on_disk_reach_the_engine(read):
    flags = ["--lora", "a=./x=1", "--lora", "b=org/y", "--kv-disk", "kv", "--kv-disk-bytes", "9", "--speculate", "off"]
    workers = engine_workers(read("", "base", *flags).models, EngineConfig(model=""), 0, on_ray=False, optional=False)
    ((engine,),) = workers.values()
    assert engine.config.adapters == {"a": "./x=1", "b": "org/y"}
    assert (engine.config.kv_disk, engine.config.kv_disk_bytes, engine.config.speculate) == ("kv", 9, "off")


def test_paths_start_at_the_files_folder(read, tmp_path):
    (tmp_path / "local").mkdir()
    (tmp_path / "secret.txt").write_bytes("from a file\r\n".encode("utf-8-sig"))
    got = read('model = "local"\n[models.b]\nmodel = "./local"\n[models."org/c"]\n[keys.k]\nkey-file = "secret.txt"')
    local = str(tmp_path / "local")
    assert [(model.name, model.source) for model in got.models] == [("local", local), ("b", local), ("org/c", "org/c")]
    assert got.keys[0].digest == digest("from a file")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("quantize = ", "quantise = ", "quantise: there is no such setting at the top; did you mean `quantize`?"),
        ("[keys.ci]", "[key.ci]", "did you mean `keys`?"),
        ("aliases", "alias", "models.chat.alias: there is no such setting in this table; did you mean `aliases`?"),
        ("max-requests", "max-request", "keys.alice.max-request: there is no such setting in this table; did you mean"),
        ('"int4"', '"int-4"', "models.coder-1.5.quantize: it cannot be 'int-4'; did you mean `int4`?"),
        ('["gpt-4o-mini"]', '["chta"]', "keys.alice.models: no model is named `chta`; did you mean `chat`?"),
        ('"coder-1.5"', "coder-1.5", 'write [models."coder-1.5"]'),
        ("8123", "81234", "port: it must be at most 65535"),
        ("8123", "81.5", "port: Expected `int`"),
        ("12.5", "nan", "stall-timeout: it must be at least 0.1"),
        ("12.5", "12,5", "is not valid TOML: Expected newline or end of document after a statement (at line 8"),
        ("version = 1", "version = 2", "this Baton reads version 1, not 2"),
        ("port = 8123", "port = 1\nPORT = 2", "`port` is set twice"),
        ("{ sql = ", "{ chat = ", "needs a name of its own, and `chat`"),
        ("port = 8123", 'lora = "a=b"', "--lora is for one model"),
        ('{ sql = "someone/sql-adapter" }', '"someone/sql-adapter"', "--lora takes NAME=PATH"),
        ("[models.chat]", "[[models.chat]]", "models.chat: it must be a table"),
        ('"café"', '"coder-1.5"', "needs a name of its own, and `coder-1.5`"),
        ('"robot"', '"second"', "keys.ci: it has the same name or the same secret as key-2"),
        ('"robot"', '" "', "keys.ci: the key is empty"),
        ('"robot"', '"ro\u00a0bot"', "keys.ci: the key has the invisible character U+00A0"),
        ('key = "robot"', 'key-file = "nowhere"', "keys.ci.key-file: cannot read nowhere"),
        ('key = "robot"', "", "keys.ci: it needs either `key` or `key-file`"),
        ('"machines"', '"a:b"', "keys.ci: a key or cache-group is named with"),
    ],
)
def test_a_mistake_names_its_place_and_the_nearest_right_word(read, old, new, words):
    with pytest.raises(SetupError) as caught:
        read(TEXT.replace(old, new, 1))
    assert words in caught.value.message and "alice's secret" not in caught.value.message


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named(read, encoding):
    with pytest.raises(SetupError, match="save it as UTF-8"):
        read(TEXT.encode(encoding))


def test_reading_again_follows_the_file_unless_it_has_a_mistake(read, tmp_path, caplog):
    before = read(TEXT).keys
    (tmp_path / "baton.toml").write_text(TEXT.replace("max-requests", "max-reqests").replace('"second"', '"third"'))
    read.source.read_again()
    assert read.source.keys == before and "did you mean `max-requests`" in caplog.text
    (tmp_path / "baton.toml").write_text(TEXT.replace('"second"', '"third"').replace("8123", "8124"))
    read.source.read_again()
    assert read.source.keys[1].digest == digest("third") and "wait for the next start" in caplog.text


def test_any_damage_gives_a_clear_error_or_none(read):
    rng, lines = random.Random(0), TEXT.splitlines()
    values = ["0", "-1", "1e400", "inf", "true", '""', '"\\u0000"', '"~nobody/x"', f'"{"x" * 5000}"', "[]", "[[1]]"]
    values += ["{}", "{ a = { b = 1 } }", "1979-05-27", "9" * 30, '["a", 1]', "[" * 5000]
    names = [*tomllib.loads(TEXT), "model", "key", "key-file", "lora", "kv-disk", "served-model-name", "threads"]
    outcomes = set()
    for _ in range(400):
        damaged, place = list(lines), rng.randrange(len(lines))
        name = rng.choice([lines[place].partition("=")[0], rng.choice(names)])
        damaged[place] = rng.choice([f"{name} = {rng.choice(values)}"] * 3 + [lines[place][: rng.randrange(12)]])
        try:
            outcomes.add(bool(read("\n".join(damaged))))
        except SetupError as error:
            outcomes.add(not error.message)
    assert outcomes == {True, False}
