"""The gate: the one process that talks to hostile zones, and to upstream on their behalf.

    service      the supervisor's messages         connection   one connection from a zone
    sandbox      what belongs to one sandbox       opening      what it turns out to carry
    workload     judges each request               server       HTTP from a zone
    rebuild      writes the new request            client       HTTP to upstream or a proxy
    trip         fetches it, redirects and all     dial         looks up, checks, connects
    package      the path through a proxy zone     grant        what a proxy may fetch
    blocks       checks what a proxy returns       digests      what upstream sent, on file

`authority`, `messages` and `routes` are for the supervisor too, and import little.
"""
