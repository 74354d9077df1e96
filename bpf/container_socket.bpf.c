/* cgroup hooks for a container. The `see` programs take their place in audit mode and on observed
 * cgroups; they are separate so that no state of the maps can make them refuse anything. */

#define GATE_V4 0xc6120001
#define DNS_PORT 53
#define PROTOCOL_MPTCP 262

static __always_inline bool is_docker_resolver(struct address *address)
{
	return is_v4(address) && address->word[3] == bpf_htonl(DOCKER_RESOLVER);
}

static __always_inline bool is_itself(struct zone *zone, struct event *event)
{
	struct address *to = &event->destination;

	if (is_loopback(to))
		return !is_docker_resolver(to);
	return is_own_address(zone, to) || owns(event->zone, to);
}

static __always_inline u8 judge_call(struct zone *zone, struct event *event)
{
	struct address *to = &event->destination;

	if (is_itself(zone, event))
		return REASON_NONE;
	if (is_docker_resolver(to))
		return REASON_NO_RULE;
	if (permits(event->zone, WAY_CALL, event->protocol, event->port, to))
		return REASON_NONE;
	if (permits(event->zone, WAY_DIRECT, event->protocol, event->port, to))
		return zone->flags & ZONE_PASSIVE ? REASON_NONE : check_lease(zone);
	return REASON_NO_RULE;
}

static __always_inline void write_address(struct bpf_sock_addr *ctx, struct address *to, bool v6)
{
	if (!v6) {
		ctx->user_ip4 = to->word[3];
		return;
	}
	ctx->user_ip6[0] = to->word[0];
	ctx->user_ip6[1] = to->word[1];
	ctx->user_ip6[2] = to->word[2];
	ctx->user_ip6[3] = to->word[3];
}

/* Whichever resolver the container is set to use, the gate answers. */
static __always_inline int ask_the_gate(struct bpf_sock_addr *ctx, struct event *event, bool v6)
{
	u64 cookie = bpf_get_socket_cookie(ctx);
	struct address asked = event->destination;
	struct address gate;

	resolvers.update(&cookie, &asked);
	set_v4(&gate, bpf_htonl(GATE_V4));
	write_address(ctx, &gate, v6);
	return SOCKET_PASS;
}

/* Resolver libraries throw away an answer that is not from the address that they asked. */
static __always_inline int answer_as_asked(struct bpf_sock_addr *ctx, bool v6)
{
	u64 cookie = bpf_get_socket_cookie(ctx);
	struct event event = {};
	struct address *asked;

	read_call(ctx, &event, v6);
	if (event.port != DNS_PORT || !is_v4(&event.destination) ||
	    event.destination.word[3] != bpf_htonl(GATE_V4))
		return SOCKET_PASS;
	asked = resolvers.lookup(&cookie);
	if (asked)
		write_address(ctx, asked, v6);
	return SOCKET_PASS;
}

static __always_inline int enforce_call(struct bpf_sock_addr *ctx, u8 kind, bool v6)
{
	struct event event = { .kind = kind };
	struct zone *zone = enclosing_zone(&event);
	u8 reason;

	if (!zone)
		return SOCKET_REFUSE;
	read_call(ctx, &event, v6);
	reason = judge_call(zone, &event);
	if (reason == REASON_NO_RULE && event.port == DNS_PORT)
		return ask_the_gate(ctx, &event, v6);
	return reason ? refuse(zone, &event, reason) : SOCKET_PASS;
}

static __always_inline int see_call(struct bpf_sock_addr *ctx, u8 kind, bool v6)
{
	struct event event = { .kind = kind, .passed = true };
	struct zone *zone = enclosing_zone(&event);
	struct tally *tally;

	if (!zone)
		return SOCKET_PASS;
	read_call(ctx, &event, v6);
	if (zone->flags & ZONE_OBSERVED) {
		tally = process_tally(zone, &event);
		if (tally)
			send_process_event(tally, &event, 0);
	} else if (judge_call(zone, &event) && event.port != DNS_PORT) {
		refuse(zone, &event, REASON_NO_RULE);
	}
	return SOCKET_PASS;
}

static __always_inline int judge_socket(struct bpf_sock *sk, bool passed)
{
	struct event event = { .kind = KIND_CREATE, .protocol = sk->protocol, .passed = passed };
	u8 reason = judge_protocol(sk);
	struct zone *zone;

	if (!reason)
		return SOCKET_PASS;
	zone = enclosing_zone(&event);
	/* Go tries multipath for every listener, and goes on without it. */
	if (zone && event.protocol != PROTOCOL_MPTCP)
		refuse(zone, &event, reason);
	return passed ? SOCKET_PASS : SOCKET_REFUSE;
}

int miraged_ccreate(struct bpf_sock *sk)
{
	return judge_socket(sk, false);
}

int miraged_cconn4(struct bpf_sock_addr *ctx)
{
	return enforce_call(ctx, KIND_CONNECT, false);
}

int miraged_cconn6(struct bpf_sock_addr *ctx)
{
	return enforce_call(ctx, KIND_CONNECT, true);
}

int miraged_csend4(struct bpf_sock_addr *ctx)
{
	return enforce_call(ctx, KIND_SENDMSG, false);
}

int miraged_csend6(struct bpf_sock_addr *ctx)
{
	return enforce_call(ctx, KIND_SENDMSG, true);
}

int miraged_crecv4(struct bpf_sock_addr *ctx)
{
	return answer_as_asked(ctx, false);
}

int miraged_crecv6(struct bpf_sock_addr *ctx)
{
	return answer_as_asked(ctx, true);
}

int miraged_seesock(struct bpf_sock *sk)
{
	return judge_socket(sk, true);
}

int miraged_seecon4(struct bpf_sock_addr *ctx)
{
	return see_call(ctx, KIND_CONNECT, false);
}

int miraged_seecon6(struct bpf_sock_addr *ctx)
{
	return see_call(ctx, KIND_CONNECT, true);
}

int miraged_seemsg4(struct bpf_sock_addr *ctx)
{
	return see_call(ctx, KIND_SENDMSG, false);
}

int miraged_seemsg6(struct bpf_sock_addr *ctx)
{
	return see_call(ctx, KIND_SENDMSG, true);
}
