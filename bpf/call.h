/* Reads a socket call into an event, and refuses one. */

#define SOCKET_PASS 1
#define SOCKET_REFUSE 0
#define TYPE_STREAM 1
#define TYPE_DGRAM 2
#define TYPE_RAW 3

static __always_inline void read_call(struct bpf_sock_addr *ctx, struct event *event, bool v6)
{
	if (v6) {
		event->destination.word[0] = ctx->user_ip6[0];
		event->destination.word[1] = ctx->user_ip6[1];
		event->destination.word[2] = ctx->user_ip6[2];
		event->destination.word[3] = ctx->user_ip6[3];
	} else {
		set_v4(&event->destination, ctx->user_ip4);
	}
	event->addressed = true;
	event->protocol = ctx->protocol;
	event->port = bpf_ntohs(ctx->user_port);
}

/* Only TCP and UDP always meet the other hooks. A ping socket runs connect, but not sendmsg. */
static __always_inline u8 judge_protocol(struct bpf_sock *sk)
{
	if ((sk->type == TYPE_STREAM && sk->protocol == IPPROTO_TCP) ||
	    (sk->type == TYPE_DGRAM && sk->protocol == IPPROTO_UDP))
		return REASON_NONE;
	return sk->type == TYPE_RAW ? REASON_RAW_SOCKET : REASON_PROTOCOL;
}

static __always_inline int refuse(struct zone *zone, struct event *event, u8 reason)
{
	struct tally *tally;

	event->reason = reason;
	tally = count_denial(zone, event);
	if (tally)
		send_process_event(tally, event, 0);
	return SOCKET_REFUSE;
}
