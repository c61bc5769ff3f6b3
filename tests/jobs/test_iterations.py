"""Which optimizer steps end an iteration of a training loop."""

from types import SimpleNamespace

from commbench.jobs.hook.commbench_hook.iterations import Iterations


def optimizer():
    return SimpleNamespace(param_groups=[{"params": []}, {"params": [object()]}])


def test_two_optimizers_make_one_step():
    counter, both = Iterations(), (optimizer(), optimizer())
    for _ in range(6):
        for one in both:
            counter.note_step(one)
    assert (counter.count, counter.was_miscounted) == (6, False)


def test_zero_steps_one_optimizer_for_each_group():
    counter, zero, groups = Iterations(), optimizer(), [[object()] for _ in range(3)]
    for _ in range(6):
        for group in groups:
            zero.param_groups = [{"params": group}]
            counter.note_step(zero)
    assert counter.count == 6


def test_a_critics_inner_loop_does_not_count():
    counter, critic, generator = Iterations(), optimizer(), optimizer()
    for _ in range(6):
        for _ in range(5):
            counter.note_step(critic)
        counter.note_step(generator)
    assert (counter.count, counter.was_miscounted) == (6, True)


def test_a_critic_after_the_generator_does_not_count():
    counter, critic, generator = Iterations(), optimizer(), optimizer()
    for _ in range(6):
        counter.note_step(generator)
        for _ in range(5):
            counter.note_step(critic)
    assert (counter.count, counter.was_miscounted) == (5, True)


def test_an_optimizer_that_skips_iterations_does_not_lengthen_them():
    counter, often, rarely = Iterations(), optimizer(), optimizer()
    for step in range(6):
        counter.note_step(often)
        if step % 3 == 2:
            counter.note_step(rarely)
    assert (counter.count, counter.was_miscounted) == (6, False)


def test_a_step_before_the_loop_does_not_stop_the_count():
    counter, trial, real = Iterations(), optimizer(), optimizer()
    counter.note_step(trial)
    for _ in range(6):
        counter.note_step(real)
    assert counter.count == 6


def test_an_optimizer_that_is_made_anew_goes_on_counting():
    counter, groups = Iterations(), optimizer().param_groups
    kept = [SimpleNamespace(param_groups=groups) for _ in range(6)]
    for one in kept:
        counter.note_step(one)
    assert counter.count == 6
