/* For a watched cgroup: what holds a container there until it is enrolled. */

#define CAP_NET_RAW (1 << 13)
#define CAP_SYS_ADMIN (1 << 21)
#define SIGSTOP 19

/* Where the running kernel keeps a task's capabilities. */
struct cap_offsets {
	u32 task_cred;
	u32 inheritable;
	u32 permitted;
	u32 bounding;
};

BPF_F_TABLE("hash", u64, struct cap_offsets, watched, MAX_ZONES, BPF_F_NO_PREALLOC);

static __always_inline bool is_enrolled(u64 cgroup)
{
	struct zone *zone = zones.lookup(&cgroup);

	return zone && !(zone->flags & ZONE_OBSERVED);
}

/* On the cgroup, both ways: only a socket of an enrolled container moves a packet. */
int miraged_hold(struct __sk_buff *skb)
{
	for (int level = 1; level <= MAX_CGROUP_LEVEL; level++) {
		u64 id = bpf_skb_ancestor_cgroup_id(skb, level);

		if (!id)
			break;
		if (is_enrolled(id))
			return SOCKET_PASS;
	}
	return SOCKET_REFUSE;
}

static __always_inline struct cap_offsets *held_by_watch(void)
{
	struct cap_offsets *found = NULL;

	for (int level = 1; level <= MAX_CGROUP_LEVEL; level++) {
		u64 id = bpf_get_current_ancestor_cgroup_id(level);

		if (!id)
			break;
		if (is_enrolled(id))
			return NULL;
		if (!found)
			found = watched.lookup(&id);
	}
	return found;
}

/* At every exec on the host. No cgroup hook sees a packet socket, so a held process that could
 * ever open one stops before its first instruction. The engine's own helpers, which run in the
 * same cgroups, are told apart by CAP_SYS_ADMIN: with that, nothing could hold them anyway. */
int miraged_pause(struct bpf_raw_tracepoint_args *ctx)
{
	struct cap_offsets *at = held_by_watch();
	u64 cred;

	if (!at)
		return 0;
	cred = read_word(bpf_get_current_task() + at->task_cred);
	if ((read_word(cred + at->bounding) | read_word(cred + at->inheritable)) & CAP_NET_RAW &&
	    !(read_word(cred + at->permitted) & CAP_SYS_ADMIN))
		bpf_send_signal(SIGSTOP);
	return 0;
}
