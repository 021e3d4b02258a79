/* Stands in for libFuzzer's main(): runs the target once on each file named. */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/fuzz/fuzz.h"

/* The buffer has the exact size, so that a sanitizer sees any read past its end. */
static void replay(const char *path)
{
	FILE *file = fopen(path, "rbe");
	struct stat status;

	if (file == NULL || fstat(fileno(file), &status) < 0)
		err(1, "%s", path);

	size_t size = (size_t)status.st_size;
	uint8_t *data = allocate(max_u64(size, 1));

	if (fread(data, 1, size, file) != size)
		err(1, "%s", path);
	fclose(file);
	fuzz_unheard_count = 0;
	LLVMFuzzerTestOneInput(data, size);
	free(data);
	/* A seed that the protocol has left behind would pass, and cover nothing. */
	if (fuzz_unheard_count > 0 && strstr(path, "/seeds/") != NULL)
		errx(1, "%s is cut off with %u messages left; update tests/fuzz/seeds.py", path,
		     fuzz_unheard_count);
}

int main(int argc, char **argv)
{
	if (argc < 2)
		errx(1, "no input; add one to tests/fuzz/corpus or tests/fuzz/seeds.py");
	LLVMFuzzerInitialize(&argc, &argv);
	for (int i = 1; i < argc; i++)
		replay(argv[i]);
	printf("%s: replayed %d inputs\n", argv[0], argc - 1);
	return 0;
}
