/* The sensor. It samples a watched cgroup in three ways, none of which runs while it sleeps:
 *
 *   a switch   when one of its threads leaves a CPU;
 *   a glance   every 4 ms, from a timer interrupt that the kernel takes anyway;
 *   a tick     every millisecond, from a timer of our own. That costs, so it can be turned off.
 *
 * The structs are mirrored in miraged/kernel/sensors.py and miraged/detect/samples.py. */

/* Where /proc/kallsyms hides addresses, bcc takes the kernel for an old one, and redefines these
 * as a helper that not every architecture has. */
#undef bpf_probe_read_kernel
#undef bpf_probe_read_user

#define MAX_CPUS 1024
#define MAX_WATCHED 4096
#define MAX_CGROUP_LEVEL 16
#define PROBE_BYTES (1 << 20)
#define PROBE_LINES 16
#define FOREIGN_NS 5000 /* Two clocks read a moment apart disagree by less than this. */
#define SHORTEST_GLANCE_NS 3200000
#define LONGEST_GLANCE_NS 4800000
/* A cgroup that switches without pause must not fill the ring buffer for the rest. */
#define SWITCH_NS 250000
#define SWITCH_BURST 8

#ifdef __aarch64__
#define IP_REGISTER 32
#else
#define IP_REGISTER 16
#endif

enum kind { TICK, GLANCE, SWITCH };

#define ALONE 1 /* Nothing else ran on this CPU since the last such sample: the traffic is ours. */
#define AFTER_LOSS 2
#define ASLEEP 4

struct sample {
	u64 time;
	u64 cgroup;
	u64 code; /* A tick's: the four bytes on each side of the instruction pointer. */
	u32 thread;
	u32 sleeps;  /* How often the thread has woken. */
	u32 ran;     /* Its microseconds on a CPU. Exact at a switch, and otherwise behind. */
	u32 waited;  /* Those on a run queue. */
	u32 traffic; /* Last-level references, or the probe's nanoseconds. */
	u32 misses;
	u32 cpu;
	u16 kind;
	u16 flags;
};

struct sensor {
	u32 has_counters;
	u32 task_sleeps;
	u32 task_ran;
	u32 task_waited;
};

struct reading {
	u64 cgroup;
	u64 time;
	struct bpf_perf_event_value references;
	struct bpf_perf_event_value misses;
};

struct cpu_state {
	struct reading tick;
	struct reading glance;
	u64 on_cpu;    /* At the last tick, by its cgroup's clock. */
	u64 successor; /* Who must be running now, if only watched threads have since the last sample. */
	u64 flags;
};

struct probe_area {
	u8 bytes[PROBE_BYTES];
};

BPF_ARRAY(sensor, struct sensor, 1);
BPF_HASH(watched, u64, u64, MAX_WATCHED); /* By cgroup: when a switch may next be sent. */
BPF_ARRAY(probe_area, struct probe_area, 1);
BPF_PERCPU_ARRAY(cpu_states, struct cpu_state, 1);
BPF_PERF_ARRAY(references, MAX_CPUS);
BPF_PERF_ARRAY(misses, MAX_CPUS);
BPF_RINGBUF_OUTPUT(samples, 1024);

/* Times the lines that the last probe with this `at` left in its cache. The bytes are all zero; adding
 * each to the next address only keeps the loads from overlapping. */
static __always_inline u32 probe_cache(struct probe_area *area, u32 at)
{
	u64 start = bpf_ktime_get_ns();

#pragma nounroll
	for (int line = 0; line < PROBE_LINES; line++) {
		at = at * 1664525 + 1013904223;
		at += *(volatile u8 *)&area->bytes[(at >> 8) & (PROBE_BYTES - 1)];
	}
	return bpf_ktime_get_ns() - start;
}

/* False if the counter was off the PMU for any of the time since its last reading. */
static __always_inline bool advance(struct bpf_perf_event_value *last,
				    struct bpf_perf_event_value *now, u32 *count)
{
	bool whole = now->running > last->running &&
		     now->running - last->running == now->enabled - last->enabled;

	*count = now->counter - last->counter;
	*last = *now;
	return whole;
}

/* Takes the traffic since `last`. False if that cannot be this cgroup's alone. */
static __always_inline bool measure(struct sample *sample, struct reading *last)
{
	struct bpf_perf_event_value value = {};
	bool ours = last->cgroup == sample->cgroup;
	u32 first = 0;
	struct sensor *settings = sensor.lookup(&first);
	struct probe_area *area = probe_area.lookup(&first);

	if (!settings || !area)
		return false;
	last->cgroup = sample->cgroup;
	last->time = sample->time;
	if (!settings->has_counters) {
		sample->traffic = probe_cache(area, sample->kind * MAX_CPUS + sample->cpu);
		return ours;
	}
	/* A read that fails leaves zeroes. */
	references.perf_counter_value(CUR_CPU_IDENTIFIER, &value, sizeof(value));
	ours &= advance(&last->references, &value, &sample->traffic);
	misses.perf_counter_value(CUR_CPU_IDENTIFIER, &value, sizeof(value));
	return ours & advance(&last->misses, &value, &sample->misses);
}

static __always_inline struct cpu_state *begin(struct sample *sample)
{
	u32 first = 0;

	if (!sample->cgroup)
		return NULL;
	sample->time = bpf_ktime_get_ns();
	sample->cpu = bpf_get_smp_processor_id();
	return cpu_states.lookup(&first);
}

static __always_inline u64 of_task(u32 offset)
{
	u64 value = 0;

	if (offset)
		bpf_probe_read_kernel(&value, sizeof(value), (void *)bpf_get_current_task() + offset);
	return value;
}

static __always_inline void send(struct sample *sample, struct cpu_state *state)
{
	u32 first = 0;
	struct sensor *settings = sensor.lookup(&first);

	if (!settings)
		return;
	sample->thread = bpf_get_current_pid_tgid();
	/* The kernel has already counted a sleep that is only beginning. */
	sample->sleeps = of_task(settings->task_sleeps) - !!(sample->flags & ASLEEP);
	sample->ran = of_task(settings->task_ran) / 1000;
	sample->waited = of_task(settings->task_waited) / 1000;
	sample->flags |= state->flags;
	state->flags =
		samples.ringbuf_output(sample, sizeof(*sample), BPF_RB_NO_WAKEUP) ? AFTER_LOSS : 0;
}

/* The tracepoints fire for the whole host, and return at once where this gives 0. */
static __always_inline u64 watched_cgroup(void)
{
	for (int level = 1; level <= MAX_CGROUP_LEVEL; level++) {
		u64 id = bpf_get_current_ancestor_cgroup_id(level);

		if (!id || watched.lookup(&id))
			return id;
	}
	return 0;
}

/* Spoils the next glance if another cgroup has had this CPU since the last one. */
static __always_inline void follow(struct sample *sample, struct cpu_state *state, u64 next)
{
	if (state->successor != bpf_get_current_task() || state->glance.cgroup != sample->cgroup)
		state->glance.cgroup = 0;
	state->successor = next;
}

int miraged_switch(struct bpf_raw_tracepoint_args *ctx)
{
	struct sample sample = { .kind = SWITCH, .cgroup = watched_cgroup() };
	struct cpu_state *state = begin(&sample);
	u64 *due;

	if (!state)
		return 0;
	follow(&sample, state, ctx->args[2]);
	due = watched.lookup(&sample.cgroup);
	if (!due || *due > sample.time + SWITCH_BURST * SWITCH_NS)
		return 0;
	*due = (*due > sample.time ? *due : sample.time) + SWITCH_NS;
	if (!ctx->args[0] && ctx->args[3]) /* Not preempted, and not left running. */
		sample.flags = ASLEEP;
	send(&sample, state);
	return 0;
}

int miraged_glance(void *ctx)
{
	struct sample sample = { .kind = GLANCE, .cgroup = watched_cgroup() };
	struct cpu_state *state = begin(&sample);
	u64 span;

	if (!state)
		return 0;
	follow(&sample, state, bpf_get_current_task());
	span = sample.time - state->glance.time;
	if (span < SHORTEST_GLANCE_NS)
		return 0;
	if (measure(&sample, &state->glance) && span < LONGEST_GLANCE_NS)
		sample.flags = ALONE;
	send(&sample, state);
	return 0;
}

int miraged_tick(void *ctx)
{
	struct sample sample = { .kind = TICK, .cgroup = bpf_get_attach_cookie(ctx) };
	struct cpu_state *state = begin(&sample);
	struct bpf_perf_event_value value = {};
	s64 elsewhere;

	if (!state)
		return 0;
	bpf_perf_prog_read_value(ctx, &value, sizeof(value));
	elsewhere = sample.time - state->tick.time - (value.counter - state->on_cpu);
	state->on_cpu = value.counter;
	if (measure(&sample, &state->tick) && elsewhere < FOREIGN_NS)
		sample.flags = ALONE;
	bpf_probe_read_user(&sample.code, sizeof(sample.code),
			    (void *)((u64 *)ctx)[IP_REGISTER] - 4);
	send(&sample, state);
	return 0;
}
