// Redis does not roll back a script that stops at a command which the user's ACL denies. So a script that writes more
// than once asks first, and cannot stop with stock taken from one place and not yet put in the other.

/** The commands that a counter's scripts ask about, each with how many arguments Redis wants after the key. */
const ARGUMENTS = {
  DECRBY: 1,
  EXISTS: 0,
  GET: 0,
  HDEL: 1,
  HGET: 1,
  HINCRBY: 2,
  HMGET: 1,
  HSET: 2,
  HSETNX: 2,
  INCRBY: 1,
  LINDEX: 1,
  PEXPIRE: 1,
  PEXPIREAT: 1,
  PEXPIRETIME: 0,
  RPUSH: 1,
  SADD: 1,
  SET: 1,
  SISMEMBER: 1,
  SREM: 1,
  UNLINK: 0,
  ZADD: 2,
  ZRANGEBYSCORE: 2,
  ZREMRANGEBYSCORE: 2,
  ZSCORE: 1,
};

export type Right = keyof typeof ARGUMENTS;

export const ALL_RIGHTS = Object.keys(ARGUMENTS) as Right[];

/**
 * The commands that `remember` of ONCE runs. It runs after the change that it records, so a script asks for these
 * beforehand.
 */
export const TO_REMEMBER: Right[] = ['ZADD', 'ZREMRANGEBYSCORE', 'PEXPIRE'];

/** Lua that ends the script with NOPERM unless the user may run all of `commands`. EVAL has checked the keys. */
export function ifAllowed(...commands: Right[]): string {
  const samples = commands.map((name) => {
    const dummyArguments = ", '0'".repeat(ARGUMENTS[name]);
    return `{ '${name}', KEYS[1]${dummyArguments} }`;
  });
  return `for _, sample in ipairs({ ${samples.join(', ')} }) do
  if not redis.acl_check_cmd(unpack(sample)) then
    return redis.error_reply('NOPERM this Redis user may not run ' .. sample[1] .. ', which a ShardedCounter needs. Grant it by ACL')
  end
end`;
}
