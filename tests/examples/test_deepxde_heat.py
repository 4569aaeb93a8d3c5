import pytest


@pytest.mark.slow
def test_ours_are_more_accurate_in_as_many_iterations(example, dde):
    module = example("deepxde_heat")
    dde.optimizers.set_LBFGS_options(maxiter=60)
    theirs, ours = module.make_model(0), module.make_model(0)
    theirs.train(verbose=0)
    module.train(
        ours, module.toe.LevenbergMarquardt(), max_iterations=60, verbose=False
    )
    errors = [module.report("", model, 0)[1] for model in (theirs, ours)]
    assert errors[1] < min(errors[0] / 100, 1e-4)


@pytest.mark.slow
def test_the_table_has_a_row_for_each_optimizer(example, dde, capsys):
    example("deepxde_heat").main(iterations=2)
    names = ("DeepXDE's", "SSBroyden", "LevenbergMarquardt")
    lines = capsys.readouterr().out.splitlines()
    rows = [line.split() for line in lines if line.startswith(names)]
    assert tuple(row[0] for row in rows) == names
    assert all(int(row[-3]) > 0 and 0 < float(row[-1]) < 10 for row in rows)
