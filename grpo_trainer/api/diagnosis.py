"""Says why there is no batch."""

from grpo_trainer.api.pacing import Pacing
from grpo_trainer.api.producers import Producers
from grpo_trainer.api.queue import GroupQueue

FRUITLESS_SECONDS = 5.0


def why_no_batch(queue: GroupQueue, producers: Producers, pacing: Pacing) -> str:
    needed, queued, alive = queue.fresh_per_batch(), queue.waiting_sequences(), producers.alive()
    reasons = [f"{queued} of {needed} sequences are queued"]
    if not alive:
        reasons.append("there is no live environment; start one")

    queued_sizes = {size for _, size in queue.waiting()}
    offered = {each.settings.group_size for each in alive}
    if queue.lacking(offered) is None and (offered or queued >= needed):
        sizes = " and ".join(map(str, sorted(queued_sizes | offered)))
        reasons.append(f"groups of {sizes} cannot add up to {needed}; change the group size or the batch size")

    owed = pacing.minimums(needed)
    for producer in alive:
        if producer.unanswered_seconds > FRUITLESS_SECONDS:
            reasons.append(
                f"{producer.name} has posted nothing for {producer.unanswered_seconds:.0f} s; it may be slow, or be "
                "discarding every group, as Atropos environments do with tied rewards and overlong sequences"
            )
        elif queue.waiting_sequences(producer.env_id) < owed.get(producer.env_id, 0):
            reasons.append(f"{producer.name} has yet to deliver its minimum share")
        elif producer.reserved or producer.asked:
            reasons.append(f"{producer.name} is sampling")
    if dropped := queue.ledger.dropped:
        reasons.append("groups dropped so far: " + ", ".join(f"{count} {why}" for why, count in dropped.items()))
    return "a batch: " + "; ".join(reasons)
