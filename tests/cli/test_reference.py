from scenarios import reference


def test_the_reference_is_what_the_code_says():
    assert reference.PAGE.read_text() == reference.page(), "it is stale. Run `make reference`."
