#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "common/auth/handshake.h"

#define KEY_A "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f"
#define KEY_B "ffeeddccbbaa99887766554433221100"
#define SERVER_KEYS "alice:" KEY_A "\nbob:" KEY_B "\n"

struct side {
	struct handshake *handshake;
	struct handshake_flight flight;
	struct error error;
	char fingerprint[17];
};

/* Gives up the keyring at once: the handshake must keep what it needs. */
static struct side side_create(enum handshake_role role, const char *keys)
{
	const char *path = role == HANDSHAKE_CLIENT ? "/client.psk" : "/server.psk";
	struct side side = {0};
	struct keyring *keyring;

	assert_int_equal(keyring_parse(path, keys, strlen(keys), &keyring, &side.error), 0);
	assert_int_equal(handshake_create(keyring, role, &side.handshake, &side.error), 0);
	text_copy(side.fingerprint, sizeof(side.fingerprint), keyring_key(keyring, 0)->fingerprint);
	keyring_destroy(keyring);
	if (role == HANDSHAKE_CLIENT)
		assert_int_equal(handshake_step(side.handshake, NULL, 0, &side.flight, &side.error),
				 0);
	return side;
}

static int side_take(struct side *side, const struct handshake_flight *flight)
{
	return handshake_step(side->handshake, flight->bytes, flight->size, &side->flight,
			      &side->error);
}

static void shake_hands(struct side *client, struct side *server)
{
	assert_int_equal(side_take(server, &client->flight), 0);
	assert_false(handshake_is_done(server->handshake));
	assert_int_equal(side_take(client, &server->flight), 0);
	assert_true(handshake_is_done(client->handshake));
	assert_int_equal(side_take(server, &client->flight), 0);
	assert_true(handshake_is_done(server->handshake));
	assert_int_equal(server->flight.size, 0); /* no ticket */
}

static struct cipher_keys side_derive(struct side *side, uint32_t stream)
{
	struct cipher_keys keys;

	assert_int_equal(handshake_derive(side->handshake, stream, &keys, &side->error), 0);
	return keys;
}

static void expect_refusal(struct side *side, const struct handshake_flight *flight,
			   const char *words)
{
	assert_int_equal(side_take(side, flight), -EACCES);
	assert_false(handshake_is_done(side->handshake));
	if (strstr(side->error.text, words) == NULL)
		fail_msg("'%s' lacks '%s'", side->error.text, words);
	assert_non_null(strstr(side->error.text, ".psk"));
	assert_non_null(strstr(side->error.text, side->fingerprint));
	handshake_destroy(side->handshake);
}

static void keys_differ_by_direction_stream_and_connection(void **state)
{
	struct cipher_key seen[8];
	size_t count = 0;

	for (int connection = 0; connection < 2; connection++) {
		struct side client = side_create(HANDSHAKE_CLIENT, "bob:" KEY_B);
		struct side server = side_create(HANDSHAKE_SERVER, SERVER_KEYS);

		shake_hands(&client, &server);
		assert_string_equal(handshake_key(server.handshake)->identity, "bob");
		for (uint32_t stream = 0; stream < 2; stream++) {
			struct cipher_keys ours = side_derive(&client, stream);
			struct cipher_keys theirs = side_derive(&server, stream);

			assert_memory_equal(&ours.send, &theirs.receive, sizeof(ours.send));
			assert_memory_equal(&ours.receive, &theirs.send, sizeof(ours.send));
			seen[count++] = ours.send;
			seen[count++] = ours.receive;
		}
		handshake_destroy(client.handshake);
		handshake_destroy(server.handshake);
	}
	for (size_t i = 0; i < count; i++) {
		for (size_t j = 0; j < i; j++)
			assert_memory_not_equal(seen[i].key, seen[j].key, sizeof(seen[i].key));
	}
}

static void each_key_of_an_identity_is_accepted_and_no_other(void **state)
{
	static const char keys[] = "alice:" KEY_A "\nbob:" KEY_A KEY_A "\nalice:" KEY_B "\n";
	static const char *const accepted[] = {"alice:" KEY_A, "alice:" KEY_B, "bob:" KEY_A KEY_A};

	for (size_t i = 0; i < ARRAY_LENGTH(accepted); i++) {
		struct side client = side_create(HANDSHAKE_CLIENT, accepted[i]);
		struct side server = side_create(HANDSHAKE_SERVER, keys);

		shake_hands(&client, &server);
		assert_string_equal(handshake_key(server.handshake)->fingerprint,
				    client.fingerprint);
		handshake_destroy(client.handshake);
		handshake_destroy(server.handshake);
	}

	struct side client = side_create(HANDSHAKE_CLIENT, "alice:" KEY_A KEY_A);
	struct side server = side_create(HANDSHAKE_SERVER, keys);

	expect_refusal(&server, &client.flight, "key differs");
	expect_refusal(&client, &server.flight, "does not accept the key");
}

static struct handshake_flight refuse_client(const char *keys, const char *server_words)
{
	struct side client = side_create(HANDSHAKE_CLIENT, keys);
	struct side server = side_create(HANDSHAKE_SERVER, SERVER_KEYS);

	expect_refusal(&server, &client.flight, server_words);
	expect_refusal(&client, &server.flight, "does not accept the key");
	return server.flight;
}

static void a_wrong_key_and_an_unknown_identity_look_alike_to_the_client(void **state)
{
	struct handshake_flight wrong = refuse_client("alice:" KEY_B, "key differs");
	struct handshake_flight unknown = refuse_client("carol:" KEY_A, "'carol' is not in");

	assert_int_equal(wrong.size, unknown.size);
	assert_memory_equal(wrong.bytes, unknown.bytes, wrong.size);
}

static void a_replay_fails_on_either_side(void **state)
{
	struct side client = side_create(HANDSHAKE_CLIENT, "alice:" KEY_A);
	struct side server = side_create(HANDSHAKE_SERVER, SERVER_KEYS);
	struct side later_client = side_create(HANDSHAKE_CLIENT, "alice:" KEY_A);
	struct side later_server = side_create(HANDSHAKE_SERVER, SERVER_KEYS);

	assert_int_equal(side_take(&server, &client.flight), 0);
	assert_int_equal(side_take(&later_server, &client.flight), 0);
	assert_int_equal(side_take(&client, &server.flight), 0);
	expect_refusal(&later_server, &client.flight, "replayed");
	expect_refusal(&later_client, &server.flight, "did not prove");
	handshake_destroy(client.handshake);
	handshake_destroy(server.handshake);
}

static void a_cut_flight_fails_at_once(void **state)
{
	struct side client = side_create(HANDSHAKE_CLIENT, "alice:" KEY_A);
	struct side server = side_create(HANDSHAKE_SERVER, SERVER_KEYS);

	client.flight.size--;
	expect_refusal(&server, &client.flight, "malformed");
	handshake_destroy(client.handshake);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(keys_differ_by_direction_stream_and_connection),
		cmocka_unit_test(a_wrong_key_and_an_unknown_identity_look_alike_to_the_client),
		cmocka_unit_test(each_key_of_an_identity_is_accepted_and_no_other),
		cmocka_unit_test(a_replay_fails_on_either_side),
		cmocka_unit_test(a_cut_flight_fails_at_once),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
