#include "dispatch/cache_watch.h"

#include "base/hash.h"
#include "base/log.h"

#define SALT_EVERY 32 /* Finding the salt takes a pass over the body, so one request in this many is looked at. */

static void warn_of_cache(struct cache_watch *watch, const char *what)
{
    if (!watch->warned)
        log_warn("the weights changed, the trainer did not flush the prefix cache, and %s: prefixes that the old "
                 "weights computed may be used again",
                 what);
    watch->warned = true;
}

/* An episode keeps the salt that it began with, so an old salt proves nothing until the version is over. */
void cache_watch_weights_changed(struct cache_watch *watch, bool flushed)
{
    if (watch->cache_is_old && watch->requests_on_version && !watch->salt_changed)
        warn_of_cache(watch, "cache_salt stayed the same");
    watch->cache_is_old = !flushed && (watch->requests_on_version || watch->cache_is_old);
    watch->earlier_salt = watch->salt;
    watch->requests_on_version = 0;
    watch->salt_changed = false;
}

void cache_watch_request(struct cache_watch *watch, const struct body *body)
{
    if (watch->requests_on_version++ % SALT_EVERY)
        return;
    struct str root = body_get(body, BODY_ROOT), salt = json_get(root, "cache_salt");
    salt = json_given(salt) ? salt : json_get(root, "extra_key"); /* Some engines call the salt this. */
    watch->salt = json_given(salt) ? hash_str(salt, 0) : 0;
    watch->salt_changed |= watch->salt != watch->earlier_salt;
    if (watch->cache_is_old && !watch->salt && !watch->earlier_salt)
        warn_of_cache(watch, json_given(json_get(body_get(body, BODY_PARAMS), "cache_salt"))
                                 ? "its cache_salt is inside sampling_params, where engines ignore it"
                                 : "it sends no cache_salt");
}
