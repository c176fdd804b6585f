"""Nothing that was typed or answered is lost: not by a reload, a second tab, or storage that fails."""

import json
from pathlib import Path

from tests.support.browser import Tab, chromium
from tests.support.servers import wait_for

FIXTURE = Path(__file__).with_name("chats-v1.json")
RECORDS = json.loads(FIXTURE.read_text("utf-8"))["records"]
WARNS_ON_LEAVING = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"


def transcript(tab):
    return [text.strip() for text in tab.texts(".message .text")]


def download(tab, button, folder):
    tab.browser.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(folder))
    tab.click(button)
    return wait_for(lambda: [*folder.glob("*.json"), *folder.glob("*.md")])[0].read_text("utf-8")


def test_a_reload_in_mid_answer_keeps_the_chat_the_draft_and_the_settings(tab, upstream, talk):
    tab.click("#settings-toggle")
    tab.type("#system", "Be brief.\nBe kind.")
    tab.type("#seed", "5")
    talk("One", "Uno")
    tab.type("#prompt", "Two", enter=True)
    upstream.asked().say("Half of")
    tab.shows(".text", "Half of")
    tab.type("#prompt", "Three")
    tab.open()
    tab.shows(".ending", "reloaded")
    assert transcript(tab) == ["One", "Uno", "Two", "Half of"] and tab.value("#prompt") == "Three"
    tab.click("#send")
    exchange = upstream.asked()
    assert exchange.contents == ["Be brief.\nBe kind.", "One", "Uno", "Two", "Half of", "Three"]
    assert exchange.body["seed"] == 5


def test_edits_and_new_answers_keep_the_old_versions(tab, upstream, talk):
    talk("One", "Uno")
    talk("Two", "Dos")
    tab.click(".regenerate")
    upstream.asked().finish("Deux")
    tab.shows("[aria-busy=false] .position", "2 / 2")
    tab.click(".user:first-child .edit")
    tab.type(".editor textarea", "Zero")
    tab.open()
    tab.click(".resend")
    (exchange := upstream.asked()).finish("Cero")
    tab.shows("[aria-busy=false] .text", "Cero")
    assert exchange.contents == ["Zero"] and transcript(tab) == ["Zero", "Cero"]
    tab.click(".previous")
    assert transcript(tab) == ["One", "Uno", "Two", "Deux"]
    tab.click(".previous")
    assert transcript(tab) == ["One", "Uno", "Two", "Dos"]


def test_chats_can_be_switched_in_mid_answer_renamed_found_deleted_and_brought_back(tab, upstream, talk):
    tab.type("#prompt", "Slow", enter=True)
    slow = upstream.asked()
    tab.click("#new-chat")
    assert talk("Quick", "Done").contents == ["Quick"]
    slow.finish("At last")
    tab.click(".rename")
    tab.type("#chat-list input", "Named", enter=True)
    assert tab.texts(".title") == ["Named", "Slow"]
    tab.click(".delete", times=2)
    tab.shows(".text", "At last")
    assert tab.texts(".title") == ["Slow"]
    tab.click(".undo")
    tab.open()
    tab.type("#search", "at LAST")
    assert transcript(tab) == ["Quick", "Done"] and tab.texts(".title") == ["Slow"]


def test_two_tabs_write_in_one_chat(tab, new_tab, router, upstream):
    tab.type("#prompt", "One", enter=True)
    (first := upstream.asked()).say("Left")
    other = new_tab(router.url)
    other.shows(".text", "Left")
    other.shows(".ending", "Another tab")
    other.click(".regenerate")
    upstream.asked().finish("Right")
    first.finish(" hand")
    other.type("#prompt", "A draft")
    tab.wait("document.querySelector('#prompt').value === 'A draft'")
    tab.shows(".text", "Right")
    tab.click(".previous")
    other.shows(".text", "Left hand")

    tab.click("#send")
    (last := upstream.asked()).say("Doomed")
    other.shows(".text", "Doomed")
    other.click(".delete")
    tab.shows("#welcome")
    last.finish(" to the end")
    tab.wait("document.querySelector('#stop').hidden && localStorage.length === 0")
    other.click(".undo")
    tab.shows(".text", "Doomed")


def test_full_storage_is_reported_and_saving_resumes_when_there_is_room(tab, talk, tmp_path):
    talk("Old " * 1000, "Fine")
    tab.click("#new-chat")
    tab.run("""for (let size = 1 << 23, filler = ""; size; size >>= 1) {
        try { localStorage.filler = filler + "x".repeat(size); filler = localStorage.filler } catch {} }""")
    talk("New", "Precious")
    tab.shows("#storage", "full")
    assert tab.run(WARNS_ON_LEAVING) and "Precious" in download(tab, "#storage button", tmp_path)
    tab.call("Input.dispatchMouseEvent", type="mouseMoved", **tab.place("#chat-list li"))
    tab.click(".delete")
    assert not tab.texts("#storage") and not tab.run(WARNS_ON_LEAVING)
    tab.open()
    tab.shows(".text", "Precious")


def test_a_browser_that_forbids_storage_still_chats_and_says_so(browser, router, upstream):
    with chromium({"profile": {"default_content_setting_values": {"cookies": 2}}}) as strict:
        tab = Tab(strict)
        tab.open(router.url)
        tab.shows("#storage", "does not let the page save")
        tab.type("#prompt", "One", enter=True)
        upstream.asked().finish("Uno")
        tab.shows(".text", "Uno")
        assert tab.run(WARNS_ON_LEAVING) and not strict.complaints


def test_version_1_opens_from_storage_and_what_is_unreadable_is_left_alone(tab, router, tmp_path):
    foreign = {"baton:chat:newer": json.dumps(RECORDS[0] | {"id": "newer", "version": 99}), "baton:chat:cut": '{"ver'}
    stored = {f"baton:{record['kind']}:{record['id']}": json.dumps(record) for record in RECORDS}
    tab.run(f"Object.assign(localStorage, {json.dumps(stored | foreign)})")
    tab.open(router.url)
    tab.shows("#model", "second")
    assert transcript(tab) == ["Name a river.", "The Rhône.", "The Nile"] and tab.texts(".title") == ["Rivers"]
    values = [tab.value(field) for field in ("#prompt", "#model", "#max-tokens", ".editor:not([hidden]) textarea")]
    assert values == ["And in 日本?", "second", "300", "Which is the shortest?"]
    assert "## second\n\n> One in France.\n\nThe **Rhône**.\n" in download(tab, "#export-markdown", tmp_path)
    tab.run("location.hash = 'newer'")
    tab.type("#prompt", "Over it")
    tab.shows("#storage", "newer Baton")
    assert foreign.items() <= tab.run("({...localStorage})").items()


def test_an_export_is_imported_whole_or_not_at_all(tab, tmp_path):
    text = FIXTURE.read_text("utf-8")
    cases = [
        (text[:-20], "cut short"),
        ("[]", "not an export"),
        (text.replace('"version": 1,\n', '"version": 2,\n'), "newer version"),
        (text.replace('"tokens": 12', '"tokens": "12"'), '"tokens" of message a1'),
        ("\ufeff" + text.replace("\n", "\r\n"), "Imported 1 chat and 5 messages."),
        (text, "Imported 0 chats and 0 messages."),
    ]
    for number, (content, said) in enumerate(cases):
        (path := tmp_path / f"{number}.txt").write_bytes(content.encode())
        tab.choose_file("#import-file", path)
        tab.shows("#told", said)
    assert json.loads(download(tab, "#chats .export-all", tmp_path)) == json.loads(text)


def test_a_mangled_export_gets_a_clear_error_or_opens(tab):
    outcomes = tab.run(f"""(async () => {{
        const [{{ readFile }}, chats] = await Promise.all([import("./page/format.js"), import("./page/chats.js")]);
        const odd = [null, undefined, -1, 1e99, "", "a2", "q1", "constructor", "chat", true, [], [1], {{}}, {{a: []}}];
        let seed = 1;
        const pick = (items) => items[(seed = (seed * 48271) % 2147483647) % items.length];
        const outcomes = new Set();
        for (let round = 0; round < 300; round++) {{
            const file = {FIXTURE.read_text("utf-8")};
            const target = pick([file, file.records, ...file.records]);
            target[pick(Object.keys(target))] = pick(odd);
            try {{
                chats.restore(readFile(JSON.stringify(file)));
                await chats.openChat("rivers");
                chats.listChats().forEach(({{ chat }}) => chats.deleteChat(chat));
                outcomes.add("opened");
            }} catch (error) {{
                outcomes.add(error.name);
            }}
        }}
        return [...outcomes].sort();
    }})()""")
    assert outcomes == ["Error", "opened"]
