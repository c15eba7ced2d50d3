import numpy as np

import safetrain
from examples import scikeras_search
from tests.zoo import no_keras_loop


def test_a_patched_search_gives_the_scores_of_a_plain_one():
    with safetrain.patch():
        ours = scikeras_search.search(shuffle=False)
    assert no_keras_loop(ours.best_estimator_.model_)
    theirs = scikeras_search.search(shuffle=False)
    np.testing.assert_allclose(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"], atol=0.005)
