import json

from benchmarks import page


def test_the_tables_are_those_of_the_records():
    text = page.PAGE.read_text(encoding="utf-8")
    assert page.with_tables(text) == text


def test_every_record_passed_on_one_kind_of_card():
    paths = (page.ROOT / "benchmarks" / "records").glob("*.json")
    records = [json.loads(path.read_text()) for path in paths]
    [(status, card)] = {(each["status"], each["device"]["name"]) for each in records}
    assert status == "passed"
    assert card in page.PAGE.read_text(encoding="utf-8")
