import tf_keras

from safetrain._private import seeds


def test_its_generator_decides_the_weights_of_the_next_layer():
    def weights():
        return tf_keras.initializers.GlorotUniform()((3, 3)).numpy().tolist()

    tf_keras.utils.set_random_seed(0)
    state = seeds.of_keras_2().generator.getstate()
    first, second = weights(), weights()
    seeds.of_keras_2().generator.setstate(state)
    assert weights() == first != second
