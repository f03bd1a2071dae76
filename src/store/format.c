/*
 * format.c
 *	  An image's checksum and version.
 */
#include "postgres.h"

#include "store/format.h"

/*
 * From format 2 on, the checksum covers the version, so that a damaged version
 * cannot pass for a newer format.
 */
pg_crc32c
mq_image_crc(const MqImage *image)
{
	pg_crc32c crc;

	INIT_CRC32C(crc);
	if (image->format != MQ_FORMAT_1)
		COMP_CRC32C(crc, &image->format, sizeof(image->format));
	COMP_CRC32C(crc, (const char *) image + offsetof(MqImage, size),
				image->size - offsetof(MqImage, size));
	FIN_CRC32C(crc);
	return crc;
}

/* Complete the header of the image that a buffer holds. */
MqImage *
mq_image_seal(StringInfo buffer)
{
	MqImage *image = (MqImage *) buffer->data;

	image->magic = MQ_IMAGE_MAGIC;
	image->format = MQ_FORMAT_VERSION;
	image->size = buffer->len;
	image->crc = mq_image_crc(image);
	return image;
}

static const char *
envelope_problem(const MqImage *stored, size_t size)
{
	if (size < offsetof(MqImage, geometry) || stored->magic != MQ_IMAGE_MAGIC)
		return "it is not a checkpoint";
	if (stored->size != size)
		return "its size is wrong";
	if (mq_image_crc(stored) != stored->crc)
		return "its checksum does not match";
	if (stored->format > MQ_FORMAT_VERSION)
		return mq_newer_format;
	if (stored->format < MQ_FORMAT_1 || size < sizeof(MqImage))
		return "its header is invalid";
	return NULL;
}

/*
 * Check the bytes of a checkpoint file or a MARK, and return them as an image
 * of the current format: "stored" itself, or a converted copy.  NULL, with
 * *problem set, if they cannot be used.
 */
const MqImage *
mq_image_decode(const MqImage *stored, size_t size, const char **problem)
{
	const MqImage *image = stored;

	*problem = envelope_problem(stored, size);
	if (*problem)
		return NULL;
	if (stored->format != MQ_FORMAT_VERSION)
	{
		StringInfoData buffer;

		initStringInfo(&buffer);
		image = mq_image_convert(stored, &buffer) ? mq_image_seal(&buffer) :
													NULL;
	}
	*problem = image ? mq_image_problem(image) : "a topic in it is invalid";
	return *problem ? NULL : image;
}
