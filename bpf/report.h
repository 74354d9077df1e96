/* Counting is exact and unconditional. Itemising runs on credit that the supervisor grants as it
 * reads, so no zone can fill the ring, even while nothing reads it. Half of the ring is shared out
 * among the zones, and the other half goes to whoever comes first. */

/* Where /proc/kallsyms hides addresses, bcc takes the kernel for an old one, and redefines these
 * as a helper that cgroup programs may not call. */
#undef bpf_probe_read_kernel
#undef bpf_probe_read_kernel_str
#undef bpf_probe_read_user

static __always_inline bool take_spare(void)
{
	u32 first = 0;
	u64 *taken = spare_taken.lookup(&first);
	u64 *credit = spare_credit.lookup(&first);

	if (!taken || !credit || *taken >= *credit)
		return false;
	__sync_fetch_and_add(taken, 1);
	return true;
}

static __always_inline bool take_credit(struct tally *tally, struct credit *credit)
{
	if (tally->reported < credit->sure || (tally->reported < credit->most && take_spare()))
		return true;
	__sync_fetch_and_add(&tally->suppressed, 1);
	return false;
}

static __always_inline void send_event(struct tally *tally, struct event *event)
{
	if (ring.ringbuf_output(event, sizeof(*event), 0))
		__sync_fetch_and_add(&tally->lost, 1);
	else
		__sync_fetch_and_add(&tally->reported, 1);
}

static __always_inline struct offsets *kernel_offsets(void)
{
	u32 first = 0;
	struct offsets *known = offsets.lookup(&first);

	return known && known->task_mm ? known : NULL;
}

static __always_inline u64 read_word(u64 address)
{
	u64 word = 0;

	bpf_probe_read_kernel(&word, sizeof(word), (void *)address);
	return word;
}

static __always_inline void identify(struct event *event)
{
	event->pid = bpf_get_current_pid_tgid() >> 32;
	bpf_get_current_comm(event->comm, sizeof(event->comm));
}

/* Copies the start of the current process's command line, and returns its full length. */
static __always_inline u32 read_arguments(struct offsets *known, char *out, u64 room)
{
	u64 mm = read_word(bpf_get_current_task() + known->task_mm);
	u64 start = read_word(mm + known->mm_arg_start);
	u64 length = read_word(mm + known->mm_arg_end) - start;

	return bpf_probe_read_user(out, length < room ? length : room, (void *)start) ? 0 : length;
}

/* Sends the event with the current process's command line, and the path that `binprm` names. */
static __always_inline void send_process_event(struct tally *tally, struct event *event, u64 binprm)
{
	struct offsets *known = kernel_offsets();
	struct process_event *out = ring.ringbuf_reserve(sizeof(struct process_event));

	if (!out) {
		__sync_fetch_and_add(&tally->lost, 1);
		return;
	}
	identify(event);
	__builtin_memcpy(out, event, sizeof(*event));
	out->path[0] = 0;
	if (known) {
		out->event.value = read_arguments(known, out->arguments, sizeof(out->arguments));
		if (binprm)
			bpf_probe_read_kernel_str(out->path, sizeof(out->path),
						  (void *)read_word(binprm + known->binprm_filename));
	}
	__sync_fetch_and_add(&tally->reported, 1);
	ring.ringbuf_submit(out, 0);
}

/* Counts a denial. Returns the tally to send it under, if the zone has credit. */
static __always_inline struct tally *count_denial(struct zone *zone, struct event *event)
{
	u64 id = event->zone;
	u64 reason = event->reason;
	struct counts *count = counts.lookup(&id);

	/* Or clang checks one copy and indexes by another, which Linux 6.1's verifier cannot follow. */
	asm volatile("" : "+r"(reason));
	if (!count || reason >= REASONS)
		return NULL;
	__sync_fetch_and_add(&count->denied[reason], 1);
	if (!take_credit(&count->denials, &zone->denial_credit))
		return NULL;
	return &count->denials;
}

/* Counts a frame that has been judged, and reports it if it is refused. */
static __always_inline void count_frame(struct zone *zone, struct event *event)
{
	u64 id = event->zone;
	struct counts *count;
	struct tally *tally;

	if (event->reason) {
		tally = count_denial(zone, event);
		if (tally)
			send_event(tally, event);
		return;
	}
	count = counts.lookup(&id);
	if (count) {
		__sync_fetch_and_add(&count->allowed_packets, 1);
		__sync_fetch_and_add(&count->allowed_bytes, event->value);
	}
}

/* The tally to send what a process did under, if the zone is traced and has credit. */
static __always_inline struct tally *process_tally(struct zone *zone, struct event *event)
{
	u64 id = event->zone;
	struct counts *count;

	if (!zone || !(zone->flags & ZONE_TRACED))
		return NULL;
	count = counts.lookup(&id);
	if (!count || !take_credit(&count->processes, &zone->process_credit))
		return NULL;
	return &count->processes;
}
