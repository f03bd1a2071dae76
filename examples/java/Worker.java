import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.UUID;

/** Usage: java Worker.java JDBC_URL IDLE_SECONDS. Sends each email at least once, until none comes for that long. */
public class Worker {
    public static void main(String[] args) throws SQLException {
        try (Connection connection = DriverManager.getConnection(args[0]);
             PreparedStatement next = connection.prepareStatement(
                 "SELECT id, attempt, body FROM mq_next('emails', 'mailer', '1 min', ?, ?)");
             PreparedStatement nack = connection.prepareStatement(
                 "SELECT mq_nack('emails', 'mailer', ?, reason => ?, attempt => ?)");
             PreparedStatement wait = connection.prepareStatement("SELECT mq_wait('emails', 'mailer', ?::interval)")) {
            wait.setString(1, args[1] + " seconds");
            UUID[] done = {};
            Integer[] attempts = {};
            while (true) {
                // Acknowledges the last job and leases the next. After a crash, a job comes again when its lease ends.
                next.setArray(1, connection.createArrayOf("uuid", done));
                next.setArray(2, connection.createArrayOf("integer", attempts));
                ResultSet job = next.executeQuery();
                done = new UUID[0];
                attempts = new Integer[0];
                if (!job.next()) {
                    ResultSet ready = wait.executeQuery();
                    if (!ready.next() || !ready.getBoolean(1)) {
                        return;
                    }
                    continue;
                }
                UUID id = job.getObject("id", UUID.class);
                int attempt = job.getInt("attempt");
                try {
                    sendEmail(job.getString("body"));
                    done = new UUID[] {id};
                    attempts = new Integer[] {attempt};
                } catch (RuntimeException error) {
                    nack.setObject(1, id);
                    nack.setString(2, error.toString());
                    nack.setInt(3, attempt);
                    nack.execute();
                }
            }
        }
    }

    static void sendEmail(String address) {
        if (!address.contains("@")) {
            throw new IllegalArgumentException("not an address");
        }
        System.out.println("mail to " + address);
    }
}
