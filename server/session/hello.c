#include "server/session/hello.h"

#include <inttypes.h>

static int check_hello(const struct wire_hello *hello, bool has_keys, struct error *error)
{
	uint32_t lowest = from_le32(hello->lowest_version);
	uint32_t highest = from_le32(hello->highest_version);
	bool offers_key = wire_has_flag(&hello->header, WIRE_HELLO_AUTHENTICATE);

	if (lowest > WIRE_VERSION || highest < WIRE_VERSION)
		return error_set_reason(error, REASON_VERSION_MISMATCH,
					"the client speaks protocol version %" PRIu32
					" and the server version %d; upgrade the older one",
					lowest > WIRE_VERSION ? lowest : highest, WIRE_VERSION);
	if (has_keys && !offers_key)
		return error_set_reason(
			error, REASON_AUTH_MISMATCH,
			"the server requires a key and the client runs with --no-auth; " KEY_ADVICE
			", and drop --no-auth");
	if (!has_keys && offers_key)
		return error_set_reason(
			error, REASON_AUTH_MISMATCH,
			"the server runs with --no-auth and the client requires a key; give "
			"both a key, or both --no-auth");
	return 0;
}

int hello_answer(struct ctrl_msgs *msgs, const struct wire_hello *hello,
		 const struct keyring *keyring, struct error *error)
{
	uint32_t flags = WIRE_HELLO_SELF_TEST | (keyring != NULL ? WIRE_HELLO_AUTHENTICATE : 0);
	struct wire_hello answer = {
		.header = wire_header(WIRE_HELLO, flags),
		.lowest_version = to_le32(WIRE_VERSION),
		.highest_version = to_le32(WIRE_VERSION),
	};
	int err = check_hello(hello, keyring != NULL, error);

	if (err == 0 && keyring != NULL)
		err = handshake_create(keyring, HANDSHAKE_SERVER, &msgs->handshake, error);
	if (err == 0)
		ctrl_msg_send(msgs, &answer, sizeof(answer));
	return err;
}
