import pytest

from router.dashboard.history import STEP_SECS, History, Row, Totals, quantile


def filled(steps, late_model_from=None):
    """Ten prompt tokens a second, and as many again for a model that comes late."""
    history = History()
    for step in range(steps):
        vectors = {None: (*Totals(prompt_tokens=10 * step * STEP_SECS), 0)}
        if late_model_from is not None and step >= late_model_from:
            vectors["late"] = (*Totals(prompt_tokens=10 * (step - late_model_from) * STEP_SECS), 0)
        history.add(Row(step * STEP_SECS, vectors))
    return history


@pytest.mark.parametrize("window", [300, 3600])
@pytest.mark.parametrize("steps", [2, 16, 17, 200, 5003])
def test_a_window_ends_now_and_is_as_full_as_the_routers_age_allows(window, steps):
    history, now = filled(steps), (steps - 1) * STEP_SECS
    whole, points = history.whole(window, None), history.points(window, None)
    assert min(window, now) - 30 < whole.seconds <= min(window, now)
    assert whole.end == points[-1].end == now
    assert len(points) <= 151
    assert {each.totals.prompt_tokens / each.seconds for each in (whole, *points)} == {10}


def test_one_sample_is_no_stretch():
    assert (filled(1).whole(300, None), filled(1).points(300, None)) == (None, [])
    assert History().whole(300, None) is None


def test_a_model_counts_from_when_it_came():
    history = filled(100, late_model_from=89)
    assert history.whole(300, "late").totals.prompt_tokens == 200
    assert history.points(300, "late")[0].totals == Totals()


def test_quantiles_are_interpolated_and_stop_at_the_last_bound():
    assert quantile(0.5, (1, 2, 4), (0, 0, 0, 0)) is None
    assert quantile(0.5, (1, 2, 4), (1, 0, 3, 0)) == pytest.approx(2 + 2 / 3)
    assert quantile(0.95, (1, 2, 4), (1, 0, 0, 9)) == 4
