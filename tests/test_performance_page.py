import json

from benchmarks import page


def test_the_tables_are_those_of_the_records():
    for path in (page.PAGE, page.README):
        text = path.read_text(encoding="utf-8")
        assert page.with_tables(text) == text


def test_every_record_passed_on_a_card_that_the_page_names():
    paths = (page.ROOT / "benchmarks" / "records").glob("*.json")
    records = [json.loads(path.read_text()) for path in paths]
    assert {each["status"] for each in records} == {"passed"}
    for card in {each["device"]["name"] for each in records}:
        assert card in page.PAGE.read_text(encoding="utf-8")
