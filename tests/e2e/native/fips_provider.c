/* An OpenSSL provider that passes on only the algorithms which a FIPS module also has. */
#include <openssl/core_dispatch.h>
#include <openssl/crypto.h>
#include <openssl/provider.h>
#include <stdbool.h>
#include <string.h>

enum {
	ALGORITHMS_MAX = 256
};

/* The starts of names. "EC:" leaves out X25519 and its kin. */
static const char *const approved[] = {
	"SHA2-", "AES-", "HMAC", "HKDF", "TLS13-KDF", "CTR-DRBG", "SEED-SRC", "EC:", "ECDH", "RSA",
};

static OSSL_LIB_CTX *library;
static OSSL_PROVIDER *full;
static OSSL_ALGORITHM offered[OSSL_OP__HIGHEST + 1][ALGORITHMS_MAX];

static bool is_approved(const char *names)
{
	for (size_t i = 0; i < sizeof(approved) / sizeof(*approved); i++)
		if (strncmp(names, approved[i], strlen(approved[i])) == 0)
			return true;
	return false;
}

static void choose_algorithms(int operation)
{
	int no_cache;
	const OSSL_ALGORITHM *each = OSSL_PROVIDER_query_operation(full, operation, &no_cache);

	for (size_t count = 0; each != NULL && each->algorithm_names != NULL; each++)
		if (is_approved(each->algorithm_names) && count < ALGORITHMS_MAX - 1)
			offered[operation][count++] = *each;
}

static const OSSL_ALGORITHM *query_operation(void *context, int operation, int *no_cache)
{
	*no_cache = 0;
	return operation <= OSSL_OP__HIGHEST ? offered[operation] : NULL;
}

static int get_capabilities(void *context, const char *name, OSSL_CALLBACK *callback, void *data)
{
	return OSSL_PROVIDER_get_capabilities(full, name, callback, data);
}

static void teardown(void *context)
{
	OSSL_PROVIDER_unload(full);
	OSSL_LIB_CTX_free(library);
}

int OSSL_provider_init(const OSSL_CORE_HANDLE *handle, const OSSL_DISPATCH *in,
		       const OSSL_DISPATCH **out, void **context)
{
	static const OSSL_DISPATCH functions[] = {
		{OSSL_FUNC_PROVIDER_QUERY_OPERATION, (void (*)(void))query_operation},
		{OSSL_FUNC_PROVIDER_GET_CAPABILITIES, (void (*)(void))get_capabilities},
		{OSSL_FUNC_PROVIDER_TEARDOWN, (void (*)(void))teardown},
		{0},
	};

	library = OSSL_LIB_CTX_new();
	full = OSSL_PROVIDER_load(library, "default");
	if (full == NULL)
		return 0;
	for (int operation = 1; operation <= OSSL_OP__HIGHEST; operation++)
		choose_algorithms(operation);
	*out = functions;
	*context = OSSL_PROVIDER_get0_provider_ctx(full);
	return 1;
}
