"""The page by mouse, by keyboard and on a phone."""

AT_END = "{ const box = document.querySelector('#scroller'); box.scrollHeight - box.scrollTop - box.clientHeight < 2 }"


def test_double_clicks_do_one_thing_and_escape_stops(tab, upstream, router):
    tab.type("#prompt", "One")
    tab.click("#send", times=2)
    upstream.asked().say("Going")
    tab.shows("[aria-busy=true] .text", "Going")
    tab.type("#prompt", "Two", enter=True)
    tab.click("#stop", times=2)
    assert tab.texts(".user .text") == ["One"] and tab.value("#prompt") == "Two"
    tab.press("Enter", shift=True)
    tab.press("Enter")
    assert upstream.asked().contents == ["One", "Going", "Two\n"]
    tab.press("Escape")
    assert tab.texts(".ending") == ["You stopped this answer."] * 2
    router.wait_until(lambda: router.call("/fleet")[1]["engines"][0]["permits"] == 0)


def test_an_example_and_the_links_leave_the_draft_alone(tab, upstream):
    tab.type("#prompt", "Mine")
    tab.click("#example")
    assert upstream.asked().body["response_format"]["json_schema"]["schema"]["required"] == ["city", "river", "sights"]
    assert tab.value("#prompt") == "Mine" and tab.texts("#active") == ["With JSON Schema"]
    assert tab.texts("#fleet a[target=_blank]") == ["API", "Metrics"]


def test_the_page_follows_an_answer_until_the_reader_scrolls_up(tab, upstream):
    tab.type("#prompt", "Long", enter=True)
    exchange = upstream.asked()

    def grow(word):
        exchange.say(f"{word}\n\n" * 40)
        tab.shows(".text", word)

    grow("alpha")
    tab.click("#settings-toggle")
    grow("beta")
    tab.wait(AT_END)
    tab.call("Input.dispatchMouseEvent", type="mouseWheel", deltaX=0, deltaY=-300, x=700, y=200)
    tab.shows("#to-end")
    grow("gamma")
    assert not tab.run(AT_END)
    tab.click("#to-end")
    grow("delta")
    tab.wait(AT_END)


def test_on_a_phone_send_is_in_reach_and_nothing_is_too_wide(tab, upstream):
    tab.resize(390, 664, phone=True)
    tab.wait("document.querySelector('#chats').hidden")
    tab.click("#settings-toggle")
    tab.click("#use-schema")
    tab.type("#system", "line\n" * 30)
    tab.type("#prompt", "word " * 300, enter=True)
    assert not tab.texts(".message")  # on a touch keyboard, Enter adds a line
    for panel in ("fleet", "chats"):
        tab.click(f"#{panel}-toggle")
        assert tab.texts(f"#{panel}") and not tab.texts("#send")
        tab.click(f"#{panel}-toggle")
    assert tab.run("document.querySelector('#send').getBoundingClientRect().bottom") < 664
    tab.click("#send")
    upstream.asked().finish(f"{'w' * 200}\n\n```\n{'x' * 200}\n```\n\n{'|column' * 20}|\n{'|-' * 20}|")
    tab.shows(".text table")
    widths = "[document.documentElement, document.querySelector('#scroller')].map(node => node.scrollWidth)"
    assert tab.run(widths) == [390, 390]
