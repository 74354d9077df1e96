/* What the programs and the supervisor share. miraged/kernel/layout.py mirrors each struct, and
 * reads the reasons' names from here. */

enum reason {
	REASON_NONE,
	REASON_NO_RULE,
	REASON_PRIVATE_ADDRESS,
	REASON_RAW_SOCKET,
	REASON_PROTOCOL,
	REASON_NOT_IP,
	REASON_VLAN,
	REASON_MALFORMED,
	REASON_IP_OPTIONS,
	REASON_FRAGMENT,
	REASON_MULTICAST,
	REASON_FORGED_SOURCE,
	REASON_LEASE_EXPIRED,
	REASONS,
};

enum kind { KIND_CREATE, KIND_CONNECT, KIND_SENDMSG, KIND_PACKET, KIND_EXEC, KIND_EXIT };

/* IPv4 is always held as ::ffff:a.b.c.d, so both spellings of an address get one verdict. */
struct address {
	u32 word[4];
};

#define ZONE_OWN_LOOPBACK 1 /* It has a network namespace to itself. */
#define ZONE_MARK_PASSES 2  /* The gate: marked sockets are the supervisor's, inside a gateway. */
#define ZONE_TRACED 4       /* It is built, so its processes are no longer miraged's own. */
#define ZONE_LEASED 8       /* It has rules for traffic that passes no gate. */
#define ZONE_PASSIVE 16     /* Nothing that it does is refused. */
#define ZONE_OBSERVED 32    /* Nor is it judged. */

/* Events are itemised until `reported` reaches `sure`, and on to `most` while there is spare room. */
struct credit {
	u64 sure;
	u64 most;
};

/* A zone is known by the id of its cgroup. Only the supervisor writes this. */
struct zone {
	struct address v4;
	struct address v6;
	struct credit denial_credit;
	struct credit process_credit;
	u64 flags;
	u64 lease; /* When those rules lapse, on the monotonic clock. */
};

struct tally {
	u64 reported;
	u64 suppressed;
	u64 lost;
};

/* Only the programs write this. */
struct counts {
	u64 allowed_packets;
	u64 allowed_bytes;
	struct tally denials;
	struct tally processes;
	u64 denied[REASONS];
};

/* What a rule is about. All but the first two are for a container's own network. */
enum way {
	WAY_CALL,      /* Calls to the port, on the link to the gateway. */
	WAY_REPLY,     /* Answers from the port, on that link. */
	WAY_DIRECT,    /* Calls to the port. */
	WAY_INBOUND,   /* Calls from outside to the port. */
	WAY_OWN,       /* The address is the container's. */
	WAY_NEIGHBOUR, /* It may find the address by ARP or neighbour discovery. */
};

struct rule_key {
	u32 prefix_bits;
	u8 protocol;
	u8 way;
	u16 port; /* Host order; 0 for any. */
	u64 zone;
	struct address address;
};

struct rule {
	u16 reason;   /* REASON_NONE permits. */
	u16 steer_to; /* If set, the port of the listener that takes the connection. */
};

/* Offsets into the kernel's own structs, from its BTF. All zero where it has none. */
struct offsets {
	u32 task_mm;
	u32 task_exit_code;
	u32 mm_arg_start;
	u32 mm_arg_end;
	u32 binprm_filename;
};

struct dialer {
	u32 pid;
	u32 length; /* Of the whole command line. */
	char arguments[192];
};

struct source {
	u64 zone;
	u32 protocol;
	u32 port;
};

/* Every message in the ring buffer starts with this. */
struct event {
	u64 zone;
	u8 kind;
	u8 reason;
	u16 port;
	u16 protocol;  /* An IP protocol, or the EtherType of a frame that is not IP. */
	u8 addressed;  /* The two addresses are filled in. */
	u8 passed;     /* The call went ahead, whatever the reason says. */
	u32 pid;
	u32 value; /* A packet's size, the full length of `arguments`, or a wait status. */
	struct address source;
	struct address destination;
	char comm[16];
};

struct process_event {
	struct event event;
	char path[128];
	char arguments[512];
};
