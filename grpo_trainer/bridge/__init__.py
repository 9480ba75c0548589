"""How the trainer's weights reach the servers, and the proof that they did.

The bridges are `single_copy`, `broadcast`, `lora` and `restart`, on `base`; `opening` picks one.
`held`, `export`, `receiver` and `patching` run in a server's worker. `allocator`, `buckets`, `channels`, `checksums`,
`deadline`, `memory` and `parts` serve both sides. The rest is the trainer's.
"""
