"""The accept length that a draft is given."""

import pytest

from tokroof import Setup, estimate


def speculation(model, **setup):
    result = estimate(model, "b300", setup=Setup(tp=8, **setup))
    return result.deployment.speculation.accept_length, result.notes


@pytest.mark.parametrize(
    ("model", "lengths"),
    [
        ("deepseek-r1", {2: 2.18, 3: 2.44}),  # LMSYS, for DeepSeek-V3
        ("deepseek-v4-pro", {1: 1.79, 2: 2.27, 3: 2.49}),  # this and the rest: InferenceX
        ("glm-5.2", {1: 1.84, 2: 2.50, 3: 2.99}),
        ("qwen3.5-397b-a17b", {1: 1.93, 2: 2.73, 3: 3.39}),
    ],
)
def test_an_mtp_layer_takes_its_published_accept_length_as_a_guess(model, lengths):
    for tokens, published in lengths.items():
        length, notes = speculation(model, draft="mtp", draft_tokens=tokens)
        assert length == pytest.approx(published, rel=0.01)
        assert any(note.startswith("A guess") and "--accept-length" in note for note in notes)


def test_other_drafts_and_a_stated_acceptance_leave_those_lengths_aside():
    eagle, _ = speculation("deepseek-r1", draft="eagle3", draft_tokens=2)
    stated, _ = speculation("deepseek-r1", draft="mtp", draft_tokens=2, acceptance=0.9)
    assert (eagle, stated) == pytest.approx((1 + 0.7 + 0.49, 1 + 0.9 + 0.81))
