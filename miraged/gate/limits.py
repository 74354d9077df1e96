"""Every limit that the gate sets. docs/gate.md gives the reasons."""

# Sizes, in bytes.
MAX_HEAD = 32 << 10
MAX_REPLY_HEAD = 128 << 10
MAX_HELLO = 32 << 10
MAX_UNREAD = 64 << 10  # Held for one connection before the gate stops reading it.
MAX_BACKLOG = 256 << 10  # Of records that the supervisor has not read.
MAX_TABLE = 64 << 20
STRIDE = 32 << 20  # The only offsets that a repository is ever asked for are multiples of it.
BLOCK = 128 << 10  # Changing it changes the digest table's format.

# Counts.
MAX_FIELDS = 100
MAX_CONNECTIONS = 256  # For each sandbox.
MAX_PROXY_CONNECTIONS = 1024
MAX_PROXY_REQUESTS = 100  # At once. apt-cacher-ng 3.7.4 leaves connections past 150 unanswered.
MAX_LOOKUPS = 4  # At once, for each sandbox.
MAX_REDIRECTS = 5
MAX_INTERIM = 32  # 1xx replies to one request.
MAX_NAMES = 4096  # With an address of their own.
MAX_CERTIFICATES = 64
DENIAL_BURST = 200
DENIALS_A_SECOND = 50

# Times, in seconds.
TURN = 0.002
REPORT_DELAY = 0.01
HEAD_TIME = 10
IDLE_TIME = 60
SILENCE_TIME = 3600
CONNECT_TIME = 20
NEXT_ADDRESS_TIME = 3
POOL_TIME = 4
PROXY_TIME = 10
LINGER_TIME = 5
