import pytest
from hypothesis import given
from hypothesis import strategies as st

from conceptserve.explain.reasons import describe_position
from conceptserve.explain.sentence import summarize_class
from conceptserve.explain.summary import (
    DEFAULT_APPEARANCE,
    ExplainedPrediction,
    Reason,
    list_named_reasons,
    select_reasons,
)
from conceptserve.methods.concept import Concept


def create_reason(name, contribution, confidence=0.9, is_target=False, **fields):
    concept = Concept(id="0" * 12, name=name, category="thing", **fields)
    return Reason(concept, contribution, confidence, is_target)


def create_word_reason(name, contribution, confidence):
    return create_reason(name, contribution, confidence, phrase=f"a {name}", model_labelled=True)


def create_unnamed_reason(contribution, position, appearance=DEFAULT_APPEARANCE, confidence=0.3):
    reason = create_reason("x #1", contribution, confidence, unnamed=True)
    return reason._replace(appearance=appearance, position=position)


def create_prediction(reasons, unexplained, omitted=0, contrast_label=None):
    logit = sum(reason.contribution for reason in reasons) + unexplained + omitted
    return ExplainedPrediction("x", contrast_label, 0.9, 0.001, logit, 0, unexplained)


@pytest.mark.parametrize(
    ("reasons", "unexplained", "expected_suffix"),
    [
        ([create_reason("a", 8)], 2, ", mainly because of a."),
        ([create_reason("a", 0.008)], 0.002, ", mainly because of a."),
        ([create_reason("a", 3)], 7, ", partly because of a; most of it is unexplained."),
        ([create_reason("a", 1)], 9, "; the known concepts explain little of this."),
        (
            [create_reason("a", -6), create_reason("b", 3)],
            7,
            ", partly because of b; most of it is unexplained.",
        ),
        ([create_reason("a", -5)], -1, ", scoring below its baseline, mainly because of a."),
        ([], 4, "; the known concepts explain little of this."),
        (
            [
                create_word_reason("gun", 4, 0.55),
                create_word_reason("lens", 3, 0.9),
                create_reason("cup", 2, 0.3),
            ],
            1,
            ", mainly because of something that looks like a gun, a lens and something that looks "
            "like cup.",
        ),
        (
            [create_reason("x", 5, is_target=True), create_reason("stripes", 3)],
            1,
            ", mainly because of the x itself and stripes.",
        ),
        (
            [
                create_word_reason("gun", 4, 0.55),
                create_reason("cup", 3, 0.3),
                create_reason("a", 2),
            ],
            1,
            ", mainly because of something that looks like a gun or cup, and a.",
        ),
        (
            [create_unnamed_reason(5, "at the top"), create_reason("a", 3)],
            1,
            ", mainly because of an unnamed pattern at the top and a.",
        ),
        (
            [
                create_unnamed_reason(5, "at the top"),
                create_unnamed_reason(3, "on the left"),
                create_unnamed_reason(2, "at the top"),
            ],
            1,
            ", mainly because of unnamed patterns at the top and another on the left.",
        ),
        (
            [
                create_unnamed_reason(5, "at the top", "a dark area", confidence=0.9),
                create_unnamed_reason(3, "on the left", "a red area"),
            ],
            1,
            ", mainly because of a dark area at the top and something that looks like a red area "
            "on the left.",
        ),
        (
            [
                create_reason("dog", 6, is_target=True),
                create_reason("x", 2, is_target=True),
                create_reason("fur", 0.6),
                create_reason("ears", 0.4),
                create_reason("grass", 0.35),
            ],
            1,
            ", mainly because of the dog itself, helped by fur and ears.",
        ),
        ([create_reason("a", 8), create_reason("b", 0.6)], 1, ", mainly because of a."),
        ([create_reason("a", 5)], -4.9, ", mainly because of a."),
        (
            [create_reason("a", 5), *(create_reason(name, 0.4) for name in "bcdefg")],
            -6,
            ", partly because of a.",
        ),
        (
            [create_reason(name, 1 - index / 100) for index, name in enumerate("abcdefghijkl")],
            1,
            "; many concepts add a little to this, led by a, b and c.",
        ),
    ],
)
def test_summary_wording_reflects_contributions(reasons, unexplained, expected_suffix):
    prediction = create_prediction(reasons, unexplained)
    assert summarize_class(prediction, reasons) == "x (90%)" + expected_suffix
    relation = "rather than" if prediction.logit > 0 else "trails"
    contrast = create_prediction(reasons, unexplained, contrast_label="y")
    assert summarize_class(contrast, reasons) == f"x (90%) {relation} y (<1%){expected_suffix}"


def test_summary_does_not_report_omitted_contributions_as_unexplained():
    assert "explain little" not in summarize_class(create_prediction([], 0.035, omitted=2.86), [])


@given(st.lists(st.floats(-9, 9), max_size=6), st.floats(-9, 9), st.floats(-9, 9))
def test_summary_is_invariant_to_logit_scale(contributions, unexplained, omitted):
    def summarize_at_scale(scale):
        ordered = sorted(
            (round(value, 2) * scale for value in contributions), key=abs, reverse=True
        )
        reasons = [
            create_reason(name, contribution)
            for name, contribution in zip("abcdef", ordered, strict=False)
        ]
        residuals = round(unexplained, 2) * scale, round(omitted, 2) * scale
        return summarize_class(create_prediction(reasons, *residuals), reasons)

    assert summarize_at_scale(1) == summarize_at_scale(2**-10)


@pytest.mark.parametrize(
    ("contributions", "total", "expected"),
    [
        ([2, 0.5, 5], 10, [2, 0]),
        ([-2, 1, -5], -6, [2, 0]),
        ([1.2, 1.3, 1.4, 1.5], 10, [3, 2, 1]),
        ([1.5], 10, []),
        ([0.9] * 10, 10, []),
        ([0.03], 0.03, []),
        ([], 1, []),
    ],
)
def test_select_reasons_returns_largest_contributions_toward_total(contributions, total, expected):
    assert select_reasons(contributions, total) == expected


@given(
    st.lists(st.tuples(st.floats(-9, 9), st.floats(0, 1), st.integers(0, 2)), max_size=6),
    st.floats(-9, 9),
)
def test_summary_states_largest_reasons_in_order(rows, unexplained):
    positions = "at the top", "on the left", "on the right", "in the centre", "at the bottom", "far"
    reasons = [
        create_unnamed_reason(value, positions[index], f"look{index}", confidence)
        if kind == 0
        else create_reason(f"name{index}", value, confidence, is_target=kind == index == 1)
        for index, (value, confidence, kind) in enumerate(rows)
    ]
    prediction = create_prediction(reasons, unexplained)
    sign = -1 if prediction.logit < 0 else 1
    summary, stated = summarize_class(prediction, reasons), list_named_reasons(prediction, reasons)
    assert stated == sorted(reasons, key=lambda r: -sign * r.contribution)[: len(stated)]
    offsets = [summary.index(reason.phrase) for reason in stated]
    assert offsets == sorted(offsets)
    assert "#" not in summary
    if "mainly" in summary:
        assert sum(abs(reason.contribution) for reason in stated) > abs(unexplained)


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ((0, 0, 40, 20), "at the top left"),
        ((0, 80, 200, 100), "at the bottom"),
        ((150, 30, 200, 70), "on the right"),
        ((60, 20, 140, 80), "in the centre"),
        ((10, 0, 200, 90), "across the image"),
    ],
)
def test_describe_position_names_part_of_image(box, expected):
    assert describe_position(box, (200, 100)) == expected


def test_summary_states_shared_surface_once():
    fur = create_reason("wiry fur", 3, model_labelled=True)
    reasons = [create_word_reason("snout with wiry fur", 5, 0.9), fur]
    assert summarize_class(create_prediction(reasons, 0), reasons).endswith("a snout and wiry fur.")
    assert summarize_class(create_prediction(reasons[:1], 0), reasons[:1]).endswith(
        "with wiry fur."
    )
