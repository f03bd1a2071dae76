/*
 * extension.h
 *	  The extension itself in this database's catalog.
 */
#ifndef MQ_EXTENSION_H
#define MQ_EXTENSION_H

extern Oid mq_extension_schema(void);
extern bool mq_extension_is_updated(void);
extern void mq_report_update_needed(void);
extern bool mq_extension_has(Oid catalog, Oid object);

#endif
