"""Deep Q-learning in a corridor. The loop stays ours; `safetrain.step` takes a decaying epsilon and a growing batch."""

import keras
import numpy as np
import tensorflow as tf

import safetrain

CELLS = np.eye(6)  # the goal is the last


class Agent:
    def __init__(self):
        self.values = keras.Sequential([keras.Input((6,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(2)])
        self.target = keras.models.clone_model(self.values)
        self.optimizer = keras.optimizers.Adam(0.01)

    @safetrain.step
    def act(self, state, chance, epsilon):
        if chance < epsilon:
            return tf.cast(chance < epsilon / 2, tf.int32)
        return tf.argmax(self.values(state[None])[0], output_type=tf.int32)

    @safetrain.step
    def learn(self, states, actions, rewards, next_states):
        wanted = rewards + 0.8 * (1 - rewards) * tf.reduce_max(self.target(next_states), axis=1)
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((tf.gather(self.values(states), actions, batch_dims=1) - wanted) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.values.trainable_weights), self.values.trainable_weights)
        return loss


def main(steps=1000):
    agent, rng, memory, cell = Agent(), np.random.default_rng(0), [], 0
    for step in range(steps):
        action = int(agent.act(CELLS[cell], rng.random(), epsilon=0.998**step))
        next_cell = max(0, cell + 2 * action - 1)
        memory.append((CELLS[cell], action, float(next_cell == 5), CELLS[next_cell]))
        cell = next_cell % 5
        sample = [memory[index] for index in rng.integers(len(memory), size=min(len(memory), 32))]
        agent.learn(*map(np.array, zip(*sample)))
        if step % 20 == 0:
            agent.target.set_weights(agent.values.get_weights())
    return agent


if __name__ == "__main__":
    agent = main()
    print("Goes right in each cell:", np.argmax(agent.values(CELLS[:5]), axis=1) == 1)
    print("Traces:", agent.act.trace_count, "of act, and", agent.learn.trace_count, "of learn")
