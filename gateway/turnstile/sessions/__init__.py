"""What outlives a request: conversations, responses and notes, and the stores that hold them.

Start with `session`, which takes one turn from loading its history to storing it. `stores` has the interface
that SQLite, Valkey and PostgreSQL implement, and `writes` makes a write exactly once on any of them.

A store holds *folders* of named values, and a folder expires as a whole. These are the kinds of folder. The
module on the right describes the values in each.

    conversation:HASH    a conversation                                      conversations
    listing:HASH         the index of one owner's conversations              listing
    response:HASH        a stored response                                   responses
    family:HASH          what the responses of related chains share          families
    discarded:HASH       the mark of a response that was not stored          discards
    repeat:HASH          the result of a request with an Idempotency-Key     repeats
    note:turn_ID         the note of a turn that is not itself stored        notebook
    reply:KEY            pointers from a reply's key to its notes            pointers
    trajectory:HASH      a trajectory                                        trajectories.stored
    sealing              the keys for `encrypted_content`                    sealing

The rest only coordinate the servers that are running, and hold no data:

    lease:SUBJECT        a lock that expires                                 leases
    fence_ID             blocks a write that got no answer                   writes
    census               whether every conversation is in the index          listing
    probe, room          trial writes, to see whether the store is full      room, stores.postgres.store
    cancels, cancel_ID   aborts that are meant for another process           turnstile.inflight.cancels

HASH comes from `codec.folder_of`, and covers the owner and any id. Where a folder has a value named `owner`,
that is the owner's hash (see `owners`), by which `turnstile store` finds an owner's data.

Comments often mention *the first release* of Turnstile. Its data must stay readable, and during a rollout its
replicas share a store with ours, so they must also be able to read what we write.
"""
