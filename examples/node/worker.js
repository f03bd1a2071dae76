// Usage: node worker.js IDLE_SECONDS. Sends each email at least once, until none comes for that long.
import pg from 'pg';

async function sendEmail(address) {
  if (!address.includes('@')) throw new Error('not an address');
  console.log('mail to', address);
}

const idle = `${process.argv[2]} seconds`;
const client = new pg.Client();
await client.connect();
try {
  let done = [[], []];
  for (;;) {
    // Acknowledges the last job and leases the next. After a crash, a job comes again when its lease ends.
    const [job] = (await client.query("SELECT * FROM mq_next('emails', 'mailer', '1 min', $1, $2)", done)).rows;
    done = [[], []];
    if (!job) {
      if (!(await client.query("SELECT mq_wait('emails', 'mailer', $1) AS ready", [idle])).rows[0].ready) break;
      continue;
    }
    try {
      await sendEmail(job.body);
      done = [[job.id], [job.attempt]];
    } catch (error) {
      await client.query("SELECT mq_nack('emails', 'mailer', $1, reason => $2, attempt => $3)",
        [job.id, String(error), job.attempt]);
    }
  }
} finally {
  await client.end();
}
