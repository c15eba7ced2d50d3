"""Twenty eager loops in the styles of public tutorials. Each takes an edition of Keras, and returns its numbers."""

import collections
import random

import numpy as np
import tensorflow as tf

LOOPS, STEPS = {}, 9


def loop(function):
    LOOPS[function.__name__] = function
    return function


def dense(keras, inputs, *widths, activation="tanh", last=None):
    hidden = [keras.layers.Dense(width, activation) for width in widths[:-1]]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(widths[-1], last)])


def convnet(keras, last=None):
    image = keras.Input((8, 8, 1))
    first = keras.layers.Conv2D(3, 3, activation="relu", name="first")(image)
    second = keras.layers.Conv2D(4, 3, activation="tanh", name="second")(first)
    return keras.Model(image, keras.layers.Dense(3, last)(keras.layers.GlobalAveragePooling2D()(second)))


def rows(*shape):
    return np.random.normal(size=shape).astype("float32")


def descend(optimizer, tape, loss, variables):
    optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
    return loss


class Corridor:
    """A walk along a line, which ends after a few steps."""

    def reset(self):
        self.place, self.left = 0.0, random.choice([3, 4])
        return np.array([self.place, 1.0])

    def step(self, action):
        self.place, self.left = self.place + float(action) - 0.5, self.left - 1
        return np.array([self.place, self.left / 4]), self.place, self.left == 0


@loop
def classifier(keras):
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dropout(0.3), keras.layers.Dense(3, "softmax")]
    model, optimizer = keras.Sequential(layers), keras.optimizers.Adam(0.05)
    accuracy, loss_of = keras.metrics.SparseCategoricalAccuracy(), keras.losses.SparseCategoricalCrossentropy()
    data, found = tf.data.Dataset.from_tensor_slices((rows(76, 4) * 40, np.arange(76) % 3)).batch(8), []
    for x, y in data:
        with tf.GradientTape() as tape:
            loss = loss_of(y, probabilities := model(x, training=True))
        found.append(descend(optimizer, tape, loss, model.trainable_weights))
        accuracy.update_state(y, probabilities)
    return found, accuracy.result(), [model(x, training=False) for x, _ in data], model.get_weights()


@loop
def watched_variables_of_a_subclass(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.hidden, self.last = [keras.layers.Dense(8, "relu") for _ in range(3)], keras.layers.Dense(2)

        def call(self, x):
            for layer in self.hidden:
                x = layer(x)
            return self.last(x)

    model, optimizer, found = Net(), keras.optimizers.Adam(0.01), []
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            logits = model(np.random.random((16, 5)))
            loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(tf.one_hot([0, 1] * 8, 2), logits))
        found += [len(watched := tape.watched_variables()), descend(optimizer, tape, loss, watched)]
    return found, model.get_weights()


@loop
def gan_with_two_tapes(keras):
    layers = [keras.layers.Dense(8, use_bias=False), keras.layers.BatchNormalization(), keras.layers.LeakyReLU()]
    maker, critic = keras.Sequential([*layers, keras.layers.Dense(2)]), dense(keras, 2, 8, 1)
    optimizers, entropy = [keras.optimizers.Adam() for _ in range(2)], keras.losses.BinaryCrossentropy(from_logits=True)
    for _ in range(STEPS):
        with tf.GradientTape() as makers_tape, tf.GradientTape() as critics_tape:
            real, fake = critic(rows(8, 2)), critic(maker(tf.random.normal((8, 3)), training=True))
            makers_loss = entropy(tf.ones_like(fake), fake)
            critics_loss = entropy(tf.ones_like(real), real) + entropy(tf.zeros_like(fake), fake)
        descend(optimizers[0], makers_tape, makers_loss, maker.trainable_variables)
        descend(optimizers[1], critics_tape, critics_loss, critic.trainable_variables)
    return maker.get_weights(), critic.get_weights()


@loop
def gan_that_freezes_its_critic(keras):
    maker = dense(keras, 3, 8, 2)
    critic = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization(), keras.layers.Dense(1)])
    both, optimizers = keras.Sequential([maker, critic]), [keras.optimizers.SGD(0.1) for _ in range(2)]
    for _ in range(STEPS):
        for model, optimizer, width in zip((critic, both), optimizers, (2, 3)):
            critic.trainable = model is critic
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(rows(8, width), training=True) - 1) ** 2)
            descend(optimizer, tape, loss, model.trainable_weights)
    return maker.get_weights(), critic.get_weights()


def penalised_critic(keras, steps, is_due):
    layers = [keras.layers.Dense(8, "tanh"), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    critic, optimizer, found = keras.Sequential(layers), keras.optimizers.RMSprop(0.01), []
    for step in range(steps):
        with tf.GradientTape() as tape:
            with tf.GradientTape() as inner:
                inner.watch(x := tf.constant(rows(8, 2)))
                scores = critic(x, training=True)
            loss = tf.reduce_mean(critic(rows(8, 2), training=True)) - tf.reduce_mean(scores**2)
            if is_due(step):
                loss += 10 * tf.reduce_mean((tf.norm(inner.gradient(scores, x), axis=1) - 1) ** 2)
        found.append(descend(optimizer, tape, loss, critic.trainable_variables))
    return found, critic.get_weights()


@loop
def gradient_penalty(keras):
    return penalised_critic(keras, STEPS, lambda step: True)


@loop
def gradient_penalty_that_begins_late(keras):
    return penalised_critic(keras, STEPS, lambda step: step > 5)


@loop
def cycle_gan_with_a_persistent_tape(keras):
    there, back = dense(keras, 2, 6, 2), dense(keras, 2, 6, 2)
    optimizers = keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.01)
    for _ in range(STEPS):
        with tf.GradientTape(persistent=True) as tape:
            x, y = rows(4, 2), rows(4, 2)
            loss = tf.reduce_mean(tf.abs(back(there(x)) - x)) + tf.reduce_mean(tf.abs(there(back(y)) - y))
        for model, optimizer in zip((there, back), optimizers):
            descend(optimizer, tape, loss, model.trainable_variables)
    return there.get_weights(), back.get_weights()


@loop
def dqn(keras):
    model, target, optimizer = dense(keras, 2, 8, 2), dense(keras, 2, 8, 2), keras.optimizers.Adam(0.01, clipnorm=1.0)
    world, memory, actions = Corridor(), collections.deque(maxlen=20), []
    state = world.reset()
    for step in range(2 * STEPS):
        actions.append(random.randrange(2) if random.random() < 0.2 else int(np.argmax(model(state[None])[0])))
        following, reward, is_done = world.step(actions[-1])
        memory.append((state, actions[-1], reward, following))
        state = world.reset() if is_done else following
        if step >= 4:
            states, taken, rewards, followers = map(np.array, zip(*random.sample(memory, 4)))
            wanted = rewards + 0.9 * np.max(target(followers), axis=1)
            with tf.GradientTape() as tape:
                loss = keras.losses.huber(wanted, tf.reduce_sum(model(states) * tf.one_hot(taken, 2), axis=1))
            descend(optimizer, tape, loss, model.trainable_variables)
        if step % 6 == 0:
            target.set_weights(model.get_weights())
    return actions, model.get_weights()


@loop
def actor_critic(keras):
    common = keras.layers.Dense(8, "relu")(given := keras.Input((2,)))
    model = keras.Model(given, [keras.layers.Dense(2, "softmax")(common), keras.layers.Dense(1)(common)])
    optimizer, world, found = keras.optimizers.AdamW(0.02, weight_decay=0.5), Corridor(), []
    for episode in range(STEPS):
        state, is_done, losses = world.reset(), False, []
        with tf.GradientTape() as tape:
            while not is_done:
                chances, value = model(tf.constant([state], tf.float32))
                action = np.random.choice(2, p=np.squeeze(chances) / np.sum(chances))
                state, reward, is_done = world.step(action)
                losses += [
                    -tf.math.log(chances[0, action]) * reward,
                    *[(value[0, 0] - reward) ** 2] * (episode % 3 > 0),
                ]
            loss = sum(losses)
        found.append(descend(optimizer, tape, loss, model.trainable_variables))
    return found, model.get_weights()


@loop
def ddpg(keras):
    actor, state, action = dense(keras, 2, 6, 1, last="tanh"), keras.Input((2,)), keras.Input((1,))
    joined = keras.layers.Dense(6, "relu")(keras.layers.Concatenate()([state, action]))
    critic = keras.Model([state, action], keras.layers.Dense(1)(joined))
    optimizers = keras.optimizers.Adam(0.01), keras.optimizers.Adam(0.02)
    for _ in range(STEPS):
        states = tf.constant(rows(8, 2))
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((critic([states, tf.constant(rows(8, 1))]) - 1) ** 2)
        descend(optimizers[1], tape, loss, critic.trainable_variables)
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(critic([states, actor(states)]))
        descend(optimizers[0], tape, loss, actor.trainable_variables)
    return actor.get_weights(), critic.get_weights()


@loop
def vae(keras):
    class AutoEncoder(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder = keras.layers.Dense(4, activity_regularizer=keras.regularizers.L1(0.01))
            self.decoder = keras.layers.Dense(5, kernel_regularizer=keras.regularizers.L2(0.01))

        def call(self, x):
            mean, log_variance = tf.split(self.encoder(x), 2, axis=1)
            self.add_loss(-0.5 * tf.reduce_mean(log_variance - mean**2 - tf.exp(log_variance) + 1))
            return self.decoder(mean + tf.exp(log_variance / 2) * tf.random.normal(tf.shape(mean)))

    model, optimizer, found = AutoEncoder(), keras.optimizers.Adam(0.01), []
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x := rows(8, 5)) - x) ** 2) + sum(model.losses)
        found += [model.losses, descend(optimizer, tape, loss, model.trainable_weights)]
    return found, model.get_weights(), tf.random.normal([2])


@loop
def pinn(keras):
    model, optimizer, found = dense(keras, 1, 8, 8, 1), keras.optimizers.Adam(0.01), []
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            with tf.GradientTape(persistent=True) as inner:
                inner.watch(x := tf.constant(rows(8, 1)))
                slope = inner.gradient(model(x), x)
            loss = tf.reduce_mean((inner.gradient(slope, x) + tf.sin(x)) ** 2) + model(tf.zeros((1, 1)))[0, 0] ** 2
        found.append(descend(optimizer, tape, loss, model.trainable_variables))
    return found, model.get_weights()


@loop
def style_transfer(keras):
    net = convnet(keras)
    net.trainable = False
    extractor = keras.Model(net.inputs[0], {name: net.get_layer(name).output for name in ("first", "second")})
    wanted, image, optimizer = extractor(rows(1, 8, 8, 1)), tf.Variable(rows(1, 8, 8, 1)), keras.optimizers.Adam(0.05)
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_mean((found - wanted[name]) ** 2) for name, found in extractor(image).items())
        descend(optimizer, tape, loss, [image])
        image.assign(tf.clip_by_value(image, -1, 1))
    return image


@loop
def grad_cam(keras):
    net, found = convnet(keras, "softmax"), []
    viewer = keras.Model(net.inputs[0], [net.get_layer("second").output, net.output])
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            activations, chances = viewer(rows(1, 8, 8, 1))
            best = chances[:, tf.argmax(chances[0])]
        found.append(activations[0] @ tf.reduce_mean(tape.gradient(best, activations), (0, 1, 2))[:, None])
    return found


@loop
def adversarial_examples(keras):
    net, image = convnet(keras), tf.constant(rows(2, 8, 8, 1))
    for _ in range(STEPS):
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(image)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits([0, 2], net(image))
        image += tape.gradient(loss, image)
    return image, len(tape.watched_variables())


@loop
def reptile(keras):
    model, optimizer = dense(keras, 1, 8, 1), keras.optimizers.SGD(0.05, momentum=0.5)
    for _ in range(4):
        old, x, phase = model.get_weights(), rows(8, 1), random.random()
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((model(x) - np.sin(x + phase)) ** 2)
            descend(optimizer, tape, loss, model.trainable_weights)
        model.set_weights([(before + after) / 2 for before, after in zip(old, model.get_weights())])
    return model.get_weights()


@loop
def maml(keras):
    model, optimizer = dense(keras, 1, 8, 1), keras.optimizers.Adam(0.01)
    for _ in range(STEPS):
        x, weights = rows(8, 1), model.trainable_variables
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                loss = tf.reduce_mean((model(x) - np.sin(x)) ** 2)
            a, b, c, d = (each - 0.1 * gradient for each, gradient in zip(weights, inner.gradient(loss, weights)))
            loss = tf.reduce_mean((tf.tanh(x @ a + b) @ c + d - np.sin(x)) ** 2)
        descend(optimizer, outer, loss, weights)
    return model.get_weights()


@loop
def masked_tagger(keras):
    layers = [keras.layers.Embedding(9, 4, mask_zero=True), keras.layers.LSTM(4, return_sequences=True)]
    encoder, optimizer = keras.Sequential(layers), keras.optimizers.Adagrad(0.1)
    head = keras.Sequential([keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)])
    found = []
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((head(encoder(np.random.randint(1, 9, (2, 4)) * [[1, 1, 0, 0], [1] * 4])) - 1) ** 2)
        weights = encoder.trainable_weights + head.trainable_weights
        optimizer.apply_gradients(zip(gradients := tape.gradient(loss, weights), weights))
        found += [loss, isinstance(gradients[0], tf.IndexedSlices)]
    return found, encoder.get_weights(), head.get_weights()


@loop
def transformer_with_a_warm_up(keras):
    class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 * tf.minimum(tf.cast(step + 1, tf.float32) / 7, 1.0)

    class Block(keras.Model):
        def __init__(self):
            super().__init__()
            self.attend, self.norm = (
                keras.layers.MultiHeadAttention(2, 2, dropout=0.1),
                keras.layers.LayerNormalization(),
            )
            self.places = np.sin(np.arange(24).reshape(6, 4)).astype("float32")

        def call(self, x, training=False):
            x = x + self.places[: x.shape[1]]
            return self.norm(x + self.attend(x, x, use_causal_mask=True, training=training))

    model, optimizer = Block(), keras.optimizers.SGD(WarmUp())
    for _ in range(STEPS):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x := rows(2, 5, 4), training=True) - x) ** 2)
        descend(optimizer, tape, loss, model.trainable_variables)
    return model.get_weights()


@loop
def distillation_with_accumulated_gradients(keras):
    teacher, student, optimizer = dense(keras, 4, 8, 3), dense(keras, 4, 3), keras.optimizers.Adamax(0.01)
    for step in range(STEPS):
        optimizer.learning_rate.assign(0.01 / (1 + step))
        totals = [tf.zeros_like(each) for each in student.trainable_variables]
        for x in rows(2, 4, 4):
            soft = tf.nn.softmax(teacher(x, training=False) / 2)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(keras.losses.KLDivergence()(soft, tf.nn.softmax(student(x) / 2)))
            totals = [a + b for a, b in zip(totals, tape.gradient(loss, student.trainable_variables))]
        optimizer.apply_gradients(zip(tf.clip_by_global_norm(totals, 1.0)[0], student.trainable_variables))
    return student.get_weights()
