import type { Connection } from './connection';

let kinds = 0;

/** State that belongs to one client, is made on first use, and goes when the client does. */
export function perClient<State extends object>(
  create: (connection: Connection) => State,
): (connection: Connection) => State {
  const kind = kinds;
  kinds++;
  return (connection) => {
    connection.states[kind] ??= create(connection);
    return connection.states[kind] as State;
  };
}

/** As `perClient`, with a separate state for each database. It is for facts about keys, which a SELECT makes untrue. */
export function perDatabase<State extends object>(
  create: (connection: Connection) => State,
): (connection: Connection) => State {
  const statesOf = perClient((): State[] => []);
  return (connection) => {
    const states = statesOf(connection);
    const { database } = connection;
    states[database] ??= create(connection);
    return states[database];
  };
}
