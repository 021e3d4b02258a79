#include "common/auth/handshake.h"

#include <endian.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>

#include "common/base/random.h"

/* These are part of the protocol: see docs/dev/protocol-security.md. */
#define CIPHER_SUITE "TLS_AES_128_GCM_SHA256"
#define CIPHER_SUITE_CODE ((const unsigned char *)"\x13\x01")
#define GROUPS "X25519:P-256"
#define FIPS_GROUPS "P-256"
#define EXPORTER_LABEL "EXPERIMENTAL-rdma-nbd-stream-v1"

enum {
	/* A handshake takes two steps, or three with a HelloRetryRequest. */
	STEPS_MAX = 4
};

enum handshake_state {
	HANDSHAKE_RUNNING,
	HANDSHAKE_DONE,
	HANDSHAKE_FAILED,
};

struct handshake {
	enum handshake_role role;
	enum handshake_state state;
	struct keyring *keyring;
	SSL *tls;
	unsigned step_count;
	unsigned key_index;           /* on a server, among the keys of the client's identity */
	const struct key *key;        /* on a server, NULL until the client names a known one */
	char claimed[IDENTITY_BYTES]; /* the identity that the client sent */
	bool has_answered;
};

static SSL_SESSION *session_of_secret(SSL *tls, const uint8_t *secret, size_t size)
{
	const SSL_CIPHER *suite = SSL_CIPHER_find(tls, CIPHER_SUITE_CODE);
	SSL_SESSION *session = SSL_SESSION_new();

	if (session != NULL && suite != NULL &&
	    SSL_SESSION_set1_master_key(session, secret, size) == 1 &&
	    SSL_SESSION_set_cipher(session, suite) == 1 &&
	    SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1)
		return session;
	SSL_SESSION_free(session);
	return NULL;
}

static int offer_key(SSL *tls, const EVP_MD *digest, const unsigned char **identity, size_t *size,
		     SSL_SESSION **session)
{
	const struct handshake *handshake = SSL_get_app_data(tls);
	const struct key *key = handshake->key;

	*identity = (const unsigned char *)key->identity;
	*size = strlen(key->identity);
	*session = session_of_secret(tls, key->secret, key->secret_size);
	return *session != NULL;
}

/* An unknown identity gets a random key, so that a peer cannot tell which identities exist. */
static int find_key(SSL *tls, const unsigned char *identity, size_t size, SSL_SESSION **session)
{
	struct handshake *handshake = SSL_get_app_data(tls);
	const struct key *key = keyring_find(handshake->keyring, (const char *)identity, size,
					     handshake->key_index);
	uint8_t decoy[32];

	random_fill(decoy, sizeof(decoy));
	text_format(handshake->claimed, sizeof(handshake->claimed), "%.*s", (int)size, identity);
	handshake->key = key;
	*session = key != NULL ? session_of_secret(tls, key->secret, key->secret_size)
			       : session_of_secret(tls, decoy, sizeof(decoy));
	return *session != NULL;
}

/* OpenSSL refuses a whole list for one group that its providers lack. */
static bool set_groups(SSL_CTX *context)
{
	if (SSL_CTX_set1_groups_list(context, GROUPS) == 1)
		return true;
	ERR_clear_error();
	return SSL_CTX_set1_groups_list(context, FIPS_GROUPS) == 1;
}

/* Sets every option that we rely on, since openssl.cnf may have changed any default. */
static SSL_CTX *context_create(void)
{
	SSL_CTX *context = SSL_CTX_new(TLS_method());

	if (context == NULL || SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) != 1 ||
	    SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) != 1 ||
	    SSL_CTX_set_ciphersuites(context, CIPHER_SUITE) != 1 || !set_groups(context) ||
	    SSL_CTX_set_num_tickets(context, 0) != 1 ||
	    SSL_CTX_set_max_early_data(context, 0) != 1) {
		SSL_CTX_free(context);
		return NULL;
	}
	SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
	SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
	SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
	SSL_CTX_set_verify(context, SSL_VERIFY_NONE, NULL);
	SSL_CTX_set_psk_use_session_callback(context, offer_key);
	SSL_CTX_set_psk_find_session_callback(context, find_key);
	return context;
}

static const char *library_reason(void)
{
	const char *reason = ERR_reason_error_string(ERR_peek_error());

	return reason != NULL ? reason : "not the expected messages";
}

static int library_failed(struct error *error)
{
	error_set(error, -EIO, "OpenSSL cannot run TLS 1.3 (%s); check openssl.cnf",
		  library_reason());
	ERR_clear_error();
	return -EIO;
}

static SSL *tls_create(const struct keyring *keyring)
{
	SSL_CTX *context = keyring_tls_context(keyring, context_create);
	SSL *tls = context != NULL ? SSL_new(context) : NULL;

	if (tls == NULL)
		return NULL;
	SSL_set_bio(tls, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
	if (SSL_get_rbio(tls) != NULL && SSL_get_wbio(tls) != NULL)
		return tls;
	SSL_free(tls);
	return NULL;
}

/* Begins afresh. Returns false, and changes nothing, if OpenSSL fails. */
static bool start_tls(struct handshake *handshake)
{
	SSL *tls = tls_create(handshake->keyring);

	if (tls == NULL)
		return false;
	SSL_free(handshake->tls);
	handshake->tls = tls;
	SSL_set_app_data(tls, handshake);
	if (handshake->role == HANDSHAKE_CLIENT) {
		handshake->key = keyring_key(handshake->keyring, 0);
		/* No certificate is trusted, so none can stand in for the key. */
		SSL_set_verify(tls, SSL_VERIFY_PEER, NULL);
		SSL_set_connect_state(tls);
	} else {
		SSL_set_accept_state(tls);
	}
	return true;
}

int handshake_create(const struct keyring *keyring, enum handshake_role role,
		     struct handshake **handshake, struct error *error)
{
	struct handshake *created = allocate(sizeof(*created));

	created->role = role;
	created->keyring = keyring_share(keyring);
	if (!start_tls(created)) {
		handshake_destroy(created);
		return library_failed(error);
	}
	*handshake = created;
	return 0;
}

void handshake_destroy(struct handshake *handshake)
{
	if (handshake == NULL)
		return;
	SSL_free(handshake->tls);
	keyring_destroy(handshake->keyring);
	free(handshake);
}

static bool is_wrong_key(void)
{
	return ERR_GET_REASON(ERR_peek_error()) == SSL_R_BINDER_DOES_NOT_VERIFY;
}

struct file_description {
	char text[sizeof(((struct error *)NULL)->text) / 2];
};

/* Its path, and the fingerprints of that identity's keys. */
static struct file_description describe_file(const struct keyring *keyring, const char *identity)
{
	struct file_description file;
	const struct key *key;
	unsigned count = 0;

	text_format(file.text, sizeof(file.text), "key file %s", keyring_path(keyring));
	for (; (key = keyring_find(keyring, identity, strlen(identity), count)) != NULL; count++) {
		if (count == 0)
			text_append(file.text, sizeof(file.text), " (identity '%s', fingerprint %s",
				    identity, key->fingerprint);
		else
			text_append(file.text, sizeof(file.text), " or %s", key->fingerprint);
	}
	text_append(file.text, sizeof(file.text), "%s", count > 0 ? ")" : "");
	return file;
}

static void explain_for_client(const struct handshake *handshake, struct error *error)
{
	struct file_description description =
		describe_file(handshake->keyring, handshake->key->identity);
	const char *file = description.text;

	if (ERR_GET_REASON(ERR_peek_error()) >= SSL_AD_REASON_OFFSET)
		error_set_reason(error, REASON_KEY_REJECTED,
				 "the server does not accept the key in %s; " KEY_ADVICE, file);
	else
		error_set_reason(
			error, REASON_KEY_REJECTED,
			"the server did not prove that it holds the key in %s (%s); check the "
			"address and the network",
			file, library_reason());
}

static void explain_for_server(const struct handshake *handshake, struct error *error)
{
	const char *identity = handshake->claimed;
	bool is_known = keyring_has_identity(handshake->keyring, identity);
	const struct key *first = keyring_key(handshake->keyring, 0);
	struct file_description description = describe_file(
		handshake->keyring, is_known || first == NULL ? identity : first->identity);
	const char *file = description.text;

	if (!is_known && identity[0] != '\0')
		error_set_reason(error, REASON_KEY_REJECTED,
				 "the client's identity '%s' is not in %s; if it should have "
				 "access, make its key with 'rdma-nbd-server add-key'",
				 identity, file);
	else if (is_wrong_key())
		error_set_reason(error, REASON_KEY_REJECTED,
				 "the client's key differs from the one in %s; give the client "
				 "that key, or a new one from 'rdma-nbd-server add-key'",
				 file);
	else
		error_set_reason(
			error, REASON_KEY_REJECTED,
			"the client did not prove that it holds a key in %s, as its handshake "
			"was %s (%s); if it is one of yours, check the network",
			file, handshake->has_answered ? "replayed or damaged" : "malformed",
			library_reason());
}

static int handshake_fail(struct handshake *handshake, struct error *error)
{
	if (handshake->role == HANDSHAKE_CLIENT)
		explain_for_client(handshake, error);
	else
		explain_for_server(handshake, error);
	ERR_clear_error();
	handshake->state = HANDSHAKE_FAILED;
	return -EACCES;
}

static enum handshake_state handshake_advance(struct handshake *handshake, const void *input,
					      size_t size)
{
	SSL *tls = handshake->tls;

	if (handshake->state != HANDSHAKE_RUNNING || handshake->step_count > STEPS_MAX ||
	    size > HANDSHAKE_FLIGHT_BYTES)
		return HANDSHAKE_FAILED;
	if (size > 0 && BIO_write(SSL_get_rbio(tls), input, (int)size) != (int)size)
		return HANDSHAKE_FAILED;

	int result = SSL_do_handshake(tls);

	/* OpenSSL calls a session "reused" if the pre-shared key was used. */
	if (result == 1)
		return SSL_session_reused(tls) && handshake->key != NULL ? HANDSHAKE_DONE
									 : HANDSHAKE_FAILED;
	/* A flight that calls for no answer is incomplete, and both sides would wait for ever. */
	if (SSL_get_error(tls, result) != SSL_ERROR_WANT_READ ||
	    BIO_ctrl_pending(SSL_get_wbio(tls)) == 0)
		return HANDSHAKE_FAILED;
	return HANDSHAKE_RUNNING;
}

/*
 * A client names only its identity, so its first message is tried with each key of that. All
 * identities get as many tries, so that the time taken tells a peer nothing.
 */
static bool start_with_next_key(struct handshake *handshake)
{
	if (handshake->role != HANDSHAKE_SERVER || handshake->step_count > 1 || !is_wrong_key() ||
	    ++handshake->key_index >= keyring_most_keys(handshake->keyring))
		return false;
	ERR_clear_error();
	return start_tls(handshake);
}

int handshake_step(struct handshake *handshake, const void *input, size_t input_size,
		   struct handshake_flight *output, struct error *error)
{
	enum handshake_state state;

	ERR_clear_error();
	handshake->step_count++;
	do
		state = handshake_advance(handshake, input, input_size);
	while (state == HANDSHAKE_FAILED && start_with_next_key(handshake));
	handshake->state = state;

	int size = BIO_read(SSL_get_wbio(handshake->tls), output->bytes, sizeof(output->bytes));

	output->size = size > 0 ? (size_t)size : 0;
	if (handshake->state == HANDSHAKE_FAILED)
		return handshake_fail(handshake, error);
	handshake->has_answered = true;
	return 0;
}

bool handshake_is_done(const struct handshake *handshake)
{
	return handshake->state == HANDSHAKE_DONE;
}

const struct key *handshake_key(const struct handshake *handshake)
{
	assert(handshake_is_done(handshake));
	return handshake->key;
}

int handshake_derive(struct handshake *handshake, uint32_t stream, struct cipher_keys *keys,
		     struct error *error)
{
	uint32_t context = htole32(stream);
	struct cipher_key by_sender[2];

	static_assert(sizeof(by_sender) == 88 && HANDSHAKE_CLIENT == 0, "as the protocol says");
	assert(handshake_is_done(handshake));
	if (SSL_export_keying_material(handshake->tls, (unsigned char *)by_sender,
				       sizeof(by_sender), EXPORTER_LABEL, strlen(EXPORTER_LABEL),
				       (const unsigned char *)&context, sizeof(context), 1) != 1)
		return library_failed(error);
	keys->send = by_sender[handshake->role];
	keys->receive = by_sender[1 - handshake->role];
	explicit_bzero(by_sender, sizeof(by_sender));
	return 0;
}
