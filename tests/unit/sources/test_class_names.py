import pytest

from detvis.sources.class_names import get_class_key, match_class_names, normalize_class_name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pin\u0303a", "pi\u00f1a"),
        ("\ufeff stop\u00a0 sign\u200b\x00\n", "stop sign"),
        ("Tank 5 m\u00b3", "Tank 5 m\u00b3"),
    ],
)
def test_normalize_class_name_keeps_the_rendered_text(name, expected):
    assert normalize_class_name(name) == expected


@pytest.mark.parametrize(
    "name", ["Stop Sign", "stop_sign", "STOP-SIGN", "\uff53top\u3000sign", "\u017ftop sign "]
)
def test_get_class_key_is_equal_for_spellings_of_one_class(name):
    assert get_class_key(name) == get_class_key("stop sign")


@pytest.mark.parametrize(
    "names", [("-1", "1"), ("AB-", "AB"), ("turn_-90", "turn_90"), ("pi\u00f1a", "pina")]
)
def test_get_class_key_differs_for_signs_and_accents(names):
    assert get_class_key(names[0]) != get_class_key(names[1])


def test_match_class_names_matches_by_key_when_unique():
    assert match_class_names(["Fox", "owl", "sea_lion"], ["sea lion", "fox "]) == [1, None, 0]


def test_match_class_names_requires_an_exact_name_when_a_list_has_both_cases():
    assert match_class_names(["k", "K", "Q"], ["K", "k", "q"]) == [1, 0, 2]
    assert match_class_names(["k", "K"], ["K"]) == [None, 0]
    assert match_class_names(["AB"], ["Ab", "aB"]) == [None]
