import pytest

import hurdlemix as hm
from hurdlemix.presentation.redaction import Redactor


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C(id)[T.1]:dose[T.1]", "C(id)[T.#2]:dose[T.1]"),
        ("where id is 'a', the parent's mean is 1.1 in a row", "where id is '#1', the parent's mean is 1.1 in a row"),
        ("where arm is 'a'", "where arm is 'a'"),
    ],
)
def test_redactor_replaces_labels_only_in_context(text, expected):
    assert Redactor({"id": ["a", "1"]}).redact_text(text) == expected


def test_redactor_keeps_predictor_that_groups_are_nested_in(trial):
    design = hm.Model("y ~ arm + (1 | arm:person)", trial, family="gamma").design
    assert set(Redactor.from_design(design, ["week"]).labels) == {"person", "week"}
