"""A whole GRPO loop, to copy and change: python examples/own_loop.py --model MODEL --steps N"""

import argparse

from grpo_trainer.loop import open_training, start_roles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save-path", help="The run directory.")
    parser.add_argument("--trainer-procs", type=int, help="How many ranks share the model.")
    parser.add_argument("--config", help="A YAML file with more of grpo-run's flags, such as data and reward.")
    flags = vars(parser.parse_args())
    model, steps = flags.pop("model"), flags.pop("steps")
    if flags["config"] is None:  # A short step on the built-in sums. The length penalty breaks a weak model's ties.
        flags |= {"gradient_accumulation_steps": 16, "max_new_tokens": 16, "lr": 2e-5}
        flags |= {"reward": ["last_number", "length"]}

    with (
        start_roles(model, training_steps=steps, **flags) as roles,  # The server, the rollout API, the environment.
        open_training(roles.config, roles.check) as (_, source, algorithm, learner, bridge, run),
        run.saving_at_a_stop(),
    ):
        run.evaluate_if_due()
        for step in range(run.step + 1, steps + 1):
            groups = source.next_batch(step)
            bridge.take_turn()  # Only a colocated server cares: it sleeps until the update is published.
            samples = algorithm.prepare(groups, learner)  # Annotate, then advantages.
            stats = learner.forward_backward(samples, algorithm.loss, step)
            with bridge.updating():  # Pause, write, publish, prove. A signal to stop never tears the weights.
                learner.optimizer_step()
            source.acknowledge(step, bridge.version)
            record = run.record(step, groups, stats)
            print(f"step {step}: reward {record['reward/mean']:.3f}, gradient norm {stats.grad_norm:.3g}", flush=True)
            run.save_if_due()
            run.evaluate_if_due()
        run.finish()


if __name__ == "__main__":
    main()
