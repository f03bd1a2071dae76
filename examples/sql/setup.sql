-- What the producers, consumers and workers expect to find.
CREATE EXTENSION IF NOT EXISTS mqstore;

CREATE TABLE orders (id bigint PRIMARY KEY, total numeric NOT NULL);
CREATE TABLE invoices (order_id bigint PRIMARY KEY, total numeric NOT NULL);

SELECT mq_create_topic('orders');
SELECT mq_subscribe('orders', 'billing');

SELECT mq_create_topic('emails');
SELECT mq_subscribe('emails', 'mailer');
