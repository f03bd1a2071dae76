/*
 * pack.h
 *	  Compressing blocks and WAL records, with what the server was built with.
 */
#ifndef MQ_PACK_H
#define MQ_PACK_H

/* Part of the file format. */
typedef enum MqPacking
{
	MQ_PACKED_NOT,
	MQ_PACKED_LZ4,
	MQ_PACKED_ZSTD,
	MQ_PACKINGS
} MqPacking;

extern bool mq_can_unpack(MqPacking packing);
extern uint32 mq_pack_within(MqPacking packing, const char *raw,
							 uint32 raw_size, char *packed, uint32 room);
extern MqPacking mq_pack(const char *raw, uint32 raw_size, char *packed,
						 uint32 *packed_size);
extern bool mq_unpack(MqPacking packing, const char *packed,
					  uint32 packed_size, char *raw, uint32 raw_size);

#endif
