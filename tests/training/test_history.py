from keras_advrobust.training.history import History


def test_a_collapsed_model_is_best_only_until_there_is_a_real_one():
    history = History()
    validations = (0.5, True), (0.48, False), (0.5, True), (0.49, False)
    best = [history.add(step, "CAP", *each) for step, each in enumerate(validations)]
    assert best == [True, True, False, True]
    assert history.best_of_all_stages()["step"] == 3
