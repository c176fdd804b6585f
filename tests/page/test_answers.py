"""How answers and refusals are shown, with a real router passing on what the test writes."""

import contextlib

from tests.support.servers import wait_for

MARKDOWN = """# Title

Some **bold**, `a < b` and a [link](docs?a=1&b=2) in main.py.

| left | right |
|---|--:|
| 1 | 2 |

<img src=picture.png onerror=alert(1)> and <b>tags</b>

<script>alert(1)</script>

![a cat](cat.png) [bad](javascript:alert(1))

```python
if a < b:
    print("<b>&amp;</b>")
```
"""


def test_markdown_is_rendered_html_stays_text_and_nothing_is_fetched(tab, talk, router):
    talk("<i>mine</i> **as typed**", MARKDOWN)
    assert tab.texts(".user .text") == ["<i>mine</i> **as typed**"]
    assert tab.texts(".text :is(h1, strong, td[align=right], .language)") == ["Title", "bold", "2", "python"]
    assert tab.texts(".text a[target=_blank]") == tab.texts(".text a") == ["link", "Image: a cat"]
    assert {"<img src=picture.png onerror=alert(1)> and <b>tags</b>", "<script>alert(1)</script>"} < {*tab.texts("p")}
    assert not tab.run("document.querySelector('#messages :is(img, script, b, i)')")
    assert all(url.startswith(router.url) and ".png" not in url for url in tab.browser.requests)
    assert tab.run("try { document.body.innerHTML = '<b>'; 'allowed' } catch { 'refused' }") == "refused"
    assert "TrustedHTML" in str(wait_for(lambda: tab.run("0") or tab.browser.complaints).pop())

    tab.browser.call("Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"])
    tab.click(".copy-code")
    tab.shows(".copy-code", "Copied")
    assert tab.run("navigator.clipboard.readText()") == 'if a < b:\n    print("<b>&amp;</b>")'
    tab.run("window.board = navigator.clipboard; delete Navigator.prototype.clipboard")  # as on plain HTTP
    tab.click(".copy-message")
    assert tab.run("board.readText()") == MARKDOWN


def test_a_growing_answer_keeps_the_selection_and_folds_its_reasoning(tab, upstream):
    tab.type("#prompt", "Think", enter=True)
    (exchange := upstream.asked()).say(reasoning_content="Let me *see*")
    tab.shows(".thought-title", "Reasoning…")
    assert not tab.texts(".reasoning")
    tab.click(".thought-title")
    exchange.say("First.\n\n```\nopen")
    tab.shows(".text pre", "open")
    tab.run("getSelection().selectAllChildren(document.querySelector('.assistant .text p'))")
    exchange.finish(" block\n```\nLast.")
    tab.shows(".text p", "Last.")
    assert tab.run("String(getSelection())").strip() == "First." and tab.texts(".reasoning em") == ["see"]


def test_only_models_that_chat_are_offered_and_the_choice_is_kept(tab, talk):
    assert tab.run("[...document.querySelector('#model').options].map(option => option.value)") == ["first", "second"]
    tab.run("document.querySelector('#model').focus()")
    tab.call("Input.dispatchKeyEvent", type="char", text="s")
    tab.open()
    tab.click("#new-chat")
    assert talk("Hi", "Hello").body["model"] == "second"


def test_a_429_keeps_the_message_and_the_draft_and_can_be_tried_again(tab, upstream, router):
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(router.post_without_reading("/v1/chat/completions", {"messages": []}))
            upstream.asked()
        tab.type("#prompt", "One", enter=True)
        tab.type("#prompt", "Two")
        tab.shows(".failure", "too busy")
    router.wait_until(lambda: router.call("/fleet")[1]["engines"][0]["permits"] == 0)
    tab.click(".regenerate")
    upstream.asked().finish("Uno")
    tab.shows("[aria-busy=false] .text", "Uno")
    assert tab.texts(".user .text") == ["One"] and tab.value("#prompt") == "Two"
    assert not tab.texts(".failure, .versions")


def test_a_502_and_a_broken_stream_are_explained_and_the_chat_goes_on(tab, upstream):
    tab.type("#prompt", "One", enter=True)
    upstream.asked().refuse(502)
    tab.shows(".problem", "proxy")
    assert tab.texts(".detail") == ["HTTP status 502"]
    tab.type("#prompt", "Two", enter=True)
    (exchange := upstream.asked()).say("Half")
    exchange.hang_up()
    tab.shows(".problem", "connection was lost")
    assert exchange.contents == ["One\n\nTwo"] and tab.texts(".assistant .text p") == ["Half"]


def test_an_answer_that_fills_the_context_gets_more_room_next_time(tab, upstream, talk):
    talk("One", "Uno")
    tab.type("#prompt", "Two", enter=True)
    upstream.asked().finish("D", "length", total_tokens=100)
    tab.shows(".ending", "ran out of room")
    tab.click(".regenerate")
    (exchange := upstream.asked()).finish("Dos")
    tab.shows("[aria-busy=false] .omitted", "first question")
    assert exchange.contents == ["Two"] and talk("Three", "Tres").contents == ["Two", "Dos", "Three"]
